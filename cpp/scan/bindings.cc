// Tells Python, while it traces, whether a step is too large to fuse.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "scan/kernels/arguments.h"
#include "scan/planner.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace seqops::scan {
namespace {

// An empty `card` stands for the first device.
bool fits(const std::string& card, int units, int element_bytes, bool backward, int gates,
          int products, int totals, int loads, int registers) {
  const Format format = element_bytes == 2 ? Format::kBfloat16 : Format::kTensorFloat32;
  const rnn::Shape shape{gates, gates, format, backward, 1, 1, 1, units};
  return products + totals == 0 ||
         fits_on_chip(shape, {products, totals, loads, registers},
                      card.empty() ? first_device_without_clusters() : card_named(card));
}

}  // namespace

void bind_planner(nb::module_& module) {
  module.attr("scan_most_arrays") = kMostArrays;
  module.def("scan_fits", fits, "card"_a, "units"_a, "element_bytes"_a, "backward"_a, "gates"_a,
             "products"_a, "totals"_a, "loads"_a, "registers"_a);
}

}  // namespace seqops::scan

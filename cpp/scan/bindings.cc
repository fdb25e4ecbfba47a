// Tells Python whether a step is too large to fuse, and who should make a matrix's gradient.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "rnn/planner/weight_gradient.h"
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

// For a matrix of `own_gates` gates, on an H100.
rnn::PlannedGradients gradients(int instances, int rows, int heads, int units, int own_gates,
                                int gates, int products, int totals, int loads, int registers) {
  const rnn::GradientShape shape{instances, heads, 0, units, own_gates, false, true};
  const rnn::Shape layers{gates, gates, Format::kBfloat16, true, instances, rows, heads, units};
  const Device device = card_named("h100");
  const auto pass =
      choose_plan(layers, {products, totals, loads, registers}, device, INT64_MAX, {});
  return {shape, plan_gradients(shape, device, pass ? &*pass : nullptr), rows,
          pass ? estimate_step_cycles(*pass, layers, device) : 0, true};
}

}  // namespace

void bind_planner(nb::module_& module) {
  module.attr("scan_most_arrays") = kMostArrays;
  module.def("scan_fits", fits, "card"_a, "units"_a, "element_bytes"_a, "backward"_a, "gates"_a,
             "products"_a, "totals"_a, "loads"_a, "registers"_a);
  module.def("scan_gradients", gradients, "instances"_a, "rows"_a, "heads"_a, "units"_a,
             "own_gates"_a, "gates"_a, "products"_a, "totals"_a, "loads"_a, "registers"_a);
}

}  // namespace seqops::scan

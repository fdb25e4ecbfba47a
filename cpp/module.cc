// The Python module: the FFI handlers, the sizes that lowering needs, and the compiler.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conv/launchers.h"
#include "ctc/launchers.h"
#include "host/disk_cache.h"
#include "host/handler.h"

namespace nb = nanobind;

namespace seqops {

namespace rnn {
Handlers handlers();
void bind_planner(nb::module_& module);
}  // namespace rnn

namespace scan {
Handlers handlers();
void bind_planner(nb::module_& module);
}  // namespace scan

namespace ctc {
Handlers handlers();
}

namespace decode {
Handlers handlers();
}

namespace conv {
Handlers handlers();
}

namespace dropout {
Handlers handlers();
}

namespace {

// Exported programs, their lists of allowed calls and compilation caches know a handler only by
// this name. So a handler must go on taking every call that a release has made to it.
std::string target_name(const std::string& handler) { return "jax_seqops_" + handler + "_v1"; }

nb::dict all_handlers() {
  nb::dict table;
  for (const Handlers& some : {rnn::handlers(), scan::handlers(), ctc::handlers(),
                               decode::handlers(), conv::handlers(), dropout::handlers()}) {
    for (const auto& [name, handler] : some) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.initialize));
      stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler.execute));
      table[target_name(name).c_str()] = stages;
    }
  }
  return table;
}

void bind_sizes(nb::module_& module) {
  module.attr("vector_bytes") = kVectorBytes;
  module.attr("ctc_strip_pairs") = ctc::kStripPairs;
  module.attr("ctc_edge_floats") = ctc::kEdgeFloats;
  nb::class_<conv::Layer>(module, "ConvLayer").def(nb::init<int, int, int, int, int, int, bool>());
  module.def("conv_fits_narrow", conv::fits_narrow);
  module.def("conv_narrow_weight_blocks", conv::narrow_weight_blocks);
  module.def("conv_dense_weight_blocks", conv::dense_weight_blocks);
  module.def("conv_depthwise_weight_blocks", conv::depthwise_weight_blocks);
  module.def("conv_fits_depthwise", conv::fits_depthwise);
  module.def("conv_fits_channels_first_depthwise", conv::fits_channels_first_depthwise);
  module.def("conv_channels_first_weight_blocks", conv::channels_first_weight_blocks);
  module.def("conv_fits_shallow", conv::fits_shallow);
  module.def("conv_fuses_activation", conv::fuses_activation);
}

void bind_compiler(nb::module_& module) {
  nb::class_<nvrtc::Installation>(module, "Nvrtc")
      .def_ro("path", &nvrtc::Installation::path)
      .def_ro("major", &nvrtc::Installation::major)
      .def_ro("minor", &nvrtc::Installation::minor)
      .def_ro("architectures", &nvrtc::Installation::architectures);
  module.attr("least_architecture") = kLeastArchitecture;
  module.def("look_for_nvrtc_in", nvrtc::look_in);
  module.def("nvrtc", nvrtc::installation, nb::rv_policy::copy);
  module.def("cache_folder", [] { return nb::bytes(disk_cache::folder().c_str()); });

  // For tests, which can thus compile a call's kernels without a GPU.
  module.def("take_listed_kernels", [] {
    nb::list kernels;
    for (const auto& [header, name, definitions] : take_listed_kernels())
      kernels.append(nb::make_tuple(header, name, definitions));
    return kernels;
  });
  module.def("compile", [](std::string header, std::string name, std::string definitions,
                           std::string card) {
    const Cubin cubin = [&] {
      const nb::gil_scoped_release others_may_run;
      return disk_cache::read_or_compile({header, name, definitions}, card_named(card).target);
    }();
    return nb::make_tuple(nb::bytes(cubin.image.data(), cubin.image.size()), cubin.log);
  });
}

}  // namespace
}  // namespace seqops

NB_MODULE(_kernels, module) {
  module.def("handlers", seqops::all_handlers);
  module.def("target_name", seqops::target_name);
  seqops::bind_sizes(module);
  seqops::bind_compiler(module);
  seqops::rnn::bind_planner(module);
  seqops::scan::bind_planner(module);
}

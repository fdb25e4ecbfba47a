// The Python module: the table of FFI handlers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string>

#include "xla/ffi/api/ffi.h"

#define SEQOPS_HANDLERS(X)  \
  X(rnn_forward)            \
  X(rnn_backward)           \
  X(ctc_forward)            \
  X(ctc_backward)           \
  X(ctc_align)              \
  X(conv_dense)             \
  X(conv_dense_weights)     \
  X(conv_depthwise)         \
  X(conv_depthwise_weights) \
  X(conv_shallow)           \
  X(conv_windows)           \
  X(dropout)

#define SEQOPS_DECLARE(name) XLA_FFI_DECLARE_HANDLER_SYMBOL(seqops_##name);
SEQOPS_HANDLERS(SEQOPS_DECLARE)

namespace nb = nanobind;

namespace seqops::rnn {
void bind_planner(nb::module_& module);
}

namespace {

// Exported programs, their lists of allowed calls and compilation caches know a handler only by
// this name. So a handler must go on taking every call that a release has made to it.
std::string target_name(const std::string& handler) { return "jax_seqops_" + handler + "_v1"; }

nb::dict handlers() {
  nb::dict table;
#define SEQOPS_ENTRY(name) \
  table[target_name(#name).c_str()] = nb::capsule(reinterpret_cast<void*>(seqops_##name));
  SEQOPS_HANDLERS(SEQOPS_ENTRY)
  return table;
}

}  // namespace

NB_MODULE(_kernels, module) {
  module.def("handlers", handlers);
  module.def("target_name", target_name);
  seqops::rnn::bind_planner(module);
}

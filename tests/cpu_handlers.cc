// CPU handlers that let the tests partition the FFI lowering over host devices.
#include <algorithm>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

// For a and b [G, P, B, N] and w [G, P, N]: y = a * w, and sum = a * b summed over B.
static ffi::Error scale(Floats a, Floats b, Floats w, ffi::Result<Floats> y,
                        ffi::Result<Floats> sum, ffi::Dictionary) {
  const int64_t rows = a.dimensions()[2], columns = a.dimensions()[3];
  std::fill_n(sum->typed_data(), sum->element_count(), 0.f);
  for (int64_t i = 0; i < int64_t(a.element_count()); ++i) {
    const int64_t shared = i / (rows * columns) * columns + i % columns;
    y->typed_data()[i] = a.typed_data()[i] * w.typed_data()[shared];
    sum->typed_data()[shared] += a.typed_data()[i] * b.typed_data()[i];
  }
  return ffi::Error::Success();
}

// Stands in for any kernel where only the compiled program is looked at.
static ffi::Error never_run(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error::Internal("this handler computes nothing");
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    scale_handler, scale,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(never_run_handler, never_run,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

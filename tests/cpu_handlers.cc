// A CPU handler that lets the tests partition the FFI lowering over host devices.
#include <algorithm>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

// For a and b [*leading, B, N] and each group's w [N]: y = a * w, and unless it is absent,
// sum = a * b summed over B. It joins parts as cpp/host/buffers.h does.
static ffi::Error scale(Floats a, Floats b, Floats w, ffi::Result<Floats> y,
                        ffi::Result<ffi::AnyBuffer> sum, ffi::Dictionary attributes) {
  const int group_axes =
      attributes.contains("group_axes") ? *attributes.get<int64_t>("group_axes") : 2;
  int64_t per_group = a.element_count();
  for (int axis = 0; axis < group_axes; ++axis) per_group /= a.dimensions()[axis];
  const int64_t columns = a.dimensions().back();
  float* sums = static_cast<float*>(sum->untyped_data());
  std::fill_n(sums, sum->element_count(), 0.f);
  for (int64_t i = 0; i < int64_t(a.element_count()); ++i) {
    const int64_t shared = i / per_group * columns + i % columns;
    y->typed_data()[i] = a.typed_data()[i] * w.typed_data()[shared];
    if (sum->element_count()) sums[shared] += a.typed_data()[i] * b.typed_data()[i];
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(scale_handler, scale,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attrs());

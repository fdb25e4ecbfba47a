// The operands and results of an FFI call. A handler declares each as an `In` or an `Out`, and XLA
// checks their number and their dtypes.
//
// A buffer starts with instance axes, which count independent problems that have their own weights.
// Part axes may follow, which cut a problem's rows so that XLA can spread them over devices. A
// handler joins the parts that it gets into one batch. Of weights it reads only the pointer, which
// leads to one copy for each instance. An absent buffer is empty, and its pointer is null.
#pragma once

#include <functional>
#include <numeric>

#include "host/stream.h"
#include "xla/ffi/api/ffi.h"

namespace seqops {

namespace ffi = xla::ffi;

// Stands for float32, bfloat16 or float16, the same in all of a call's buffers.
using AnyFloat = void;

struct LeadingAxes {
  int instances = 2, parts = 0;
};

template <class T>
struct Buffer {
  ffi::AnyBuffer buffer;
  LeadingAxes axes;

  static bool accepts(ffi::DataType dtype) {
    using enum ffi::DataType;
    if (std::is_same_v<T, AnyFloat>) return dtype == F32 || dtype == BF16 || dtype == F16;
    if (std::is_same_v<T, float> || std::is_same_v<T, float2>) return dtype == F32;
    if (std::is_same_v<T, int32_t>) return dtype == S32;
    if (std::is_same_v<T, uint32_t>) return dtype == U32;
    return dtype == U8 || dtype == PRED;
  }

  T* data() const {
    if (!buffer.element_count()) return nullptr;
    if constexpr (!std::is_void_v<T>) require_aligned(alignof(T), buffer.untyped_data());
    return static_cast<T*>(buffer.untyped_data());
  }
  int64_t bytes() const { return buffer.size_bytes(); }
  int64_t instances() const { return product(0, axes.instances); }
  int64_t rows() const { return product(axes.instances, axes.parts + 1); }
  // The size of an axis after the leading ones.
  int64_t size(int axis) const { return product(axes.instances + axes.parts + axis, 1); }

  Format format(bool exact = false) const {
    if (buffer.element_type() == ffi::DataType::BF16) return Format::kBfloat16;
    if (buffer.element_type() == ffi::DataType::F16) return Format::kFloat16;
    return exact ? Format::kFloat32 : Format::kTensorFloat32;
  }

 private:
  int64_t product(size_t first_axis, int count) const {
    if (first_axis + count > buffer.dimensions().size())
      throw std::runtime_error("a buffer has too few axes");
    const auto first = buffer.dimensions().begin() + first_axis;
    return std::accumulate(first, first + count, int64_t(1), std::multiplies());
  }
};

template <class T>
struct In : Buffer<T> {};

template <class T>
struct Out : Buffer<T> {};

// Any number of further operands or results, whose dtypes the handler must look at itself.
template <class Remaining>
struct More {
  Remaining remaining;
  LeadingAxes axes;

  size_t size() const { return remaining.size(); }
  Buffer<void> operator[](size_t index) const {
    const auto found = remaining.template get<ffi::AnyBuffer>(index);
    if (found.has_error()) throw std::runtime_error(found.error().message());
    if constexpr (std::is_same_v<Remaining, ffi::RemainingArgs>) {
      return {found.value(), axes};
    } else {
      return {*ffi::Result(found.value()), axes};
    }
  }
};

using MoreOperands = More<ffi::RemainingArgs>;
using MoreResults = More<ffi::RemainingRets>;

template <class Declared>
std::optional<Declared> decode_buffer(void* raw, ffi::DiagnosticEngine& diagnostic) {
  const ffi::AnyBuffer buffer(static_cast<XLA_FFI_Buffer*>(raw));
  if (!buffer.element_count() || Declared::accepts(buffer.element_type()))
    return Declared{{buffer}};
  return diagnostic.Emit("Wrong buffer dtype: ") << XLA_FFI_DataType(buffer.element_type());
}

}  // namespace seqops

template <class T>
struct xla::ffi::ArgDecoding<seqops::In<T>> {
  static auto Decode(XLA_FFI_ArgType, void* raw, DiagnosticEngine& diagnostic) {
    return seqops::decode_buffer<seqops::In<T>>(raw, diagnostic);
  }
};

template <class T>
struct xla::ffi::RetDecoding<seqops::Out<T>> {
  static std::optional<Result<seqops::Out<T>>> Decode(XLA_FFI_RetType, void* raw,
                                                      DiagnosticEngine& diagnostic) {
    return seqops::decode_buffer<seqops::Out<T>>(raw, diagnostic);
  }
};

// One FFI call as a handler sees it.
//
// Every buffer is [G, P, ...]: G * P independent problems, which kernels call groups. An absent
// buffer is empty, and its pointer is null.
#pragma once

#include <exception>
#include <string_view>

#include "common/launch.h"
#include "xla/ffi/api/ffi.h"

namespace seqops {

namespace ffi = xla::ffi;

class Tensor {
 public:
  explicit Tensor(ffi::AnyBuffer buffer) : buffer_(buffer) {}

  template <class T = void>
  T* data() const {
    return buffer_.element_count() ? static_cast<T*>(buffer_.untyped_data()) : nullptr;
  }
  int64_t bytes() const { return buffer_.size_bytes(); }
  int64_t groups() const { return buffer_.dimensions()[0] * buffer_.dimensions()[1]; }
  // The size of an axis after the two group axes.
  int64_t size(int axis) const { return buffer_.dimensions()[2 + axis]; }

  Format format(bool exact = false) const {
    switch (buffer_.element_type()) {
      case ffi::DataType::BF16:
        return Format::kBfloat16;
      case ffi::DataType::F16:
        return Format::kFloat16;
      case ffi::DataType::F32:
        return exact ? Format::kFloat32 : Format::kTensorFloat32;
      default:
        throw std::runtime_error("expected float32, bfloat16 or float16");
    }
  }

 private:
  ffi::AnyBuffer buffer_;
};

struct Call {
  cudaStream_t stream;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  Tensor operand(size_t index) const { return Tensor(unwrap(operands.get<ffi::AnyBuffer>(index))); }
  Tensor result(size_t index) const { return Tensor(*unwrap(results.get<ffi::AnyBuffer>(index))); }

  bool has(std::string_view name) const { return attributes.contains(name); }
  int64_t integer(std::string_view name) const { return unwrap(attributes.get<int64_t>(name)); }
  float real(std::string_view name) const { return unwrap(attributes.get<float>(name)); }
  std::string_view text(std::string_view name) const {
    return unwrap(attributes.get<std::string_view>(name));
  }
  // Overrides are attributes that only tests and tuning set.
  int64_t integer_override(std::string_view name) const { return has(name) ? integer(name) : 0; }
  std::string_view text_override(std::string_view name) const {
    return has(name) ? text(name) : "";
  }

 private:
  template <class T>
  static T unwrap(ffi::ErrorOr<T> found) {
    if (found.has_error()) throw std::runtime_error(found.error().message());
    return found.value();
  }
};

// Fills every result that does not overwrite an operand with NaN, to expose unwritten elements.
inline void poison_results(const Call& call) {
  for (size_t r = 0; r < call.results.size(); ++r) {
    const Tensor result = call.result(r);
    bool fresh = result.data() != nullptr;
    for (size_t o = 0; o < call.operands.size(); ++o) {
      fresh &= call.operand(o).data() != result.data();
    }
    if (fresh) check(cudaMemsetAsync(result.data(), 0xff, result.bytes(), call.stream), "poison");
  }
}

template <void (*Run)(const Call&)>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    const Call call{stream, operands, results, attributes};
    if (call.integer_override("poison")) poison_results(call);
    Run(call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_seqops: ") + error.what());
  }
}

}  // namespace seqops

// Defines the XLA handler `symbol`, which calls `run`. Handlers may be captured in CUDA graphs, so
// they never allocate, synchronise, or read device memory from the host.
#define SEQOPS_DEFINE_HANDLER(symbol, run)                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, ::seqops::handle<run>,                       \
                                ::xla::ffi::Ffi::Bind()                              \
                                    .Ctx<::xla::ffi::PlatformStream<cudaStream_t>>() \
                                    .RemainingArgs()                                 \
                                    .RemainingRets()                                 \
                                    .Attrs(),                                        \
                                {::xla::ffi::Traits::kCmdBufferCompatible})

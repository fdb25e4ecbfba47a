// One FFI call as a handler sees it.
//
// A buffer starts with instance axes, which count independent problems that have their own weights.
// Part axes may follow, which cut a problem's rows so that XLA can spread them over devices. A
// handler joins the parts that it gets into one batch. Of weights it reads only the pointer, which
// leads to one copy for each instance. An absent buffer is empty, and its pointer is null.
#pragma once

#include <exception>
#include <functional>
#include <numeric>
#include <string_view>

#include "host/launch.h"
#include "xla/ffi/api/ffi.h"

namespace seqops {

namespace ffi = xla::ffi;

struct LeadingAxes {
  int instances = 2, parts = 0;
};

class Tensor {
 public:
  Tensor(ffi::AnyBuffer buffer, LeadingAxes axes) : buffer_(buffer), axes_(axes) {}

  template <class T = void>
  T* data() const {
    if constexpr (!std::is_void_v<T>) require_aligned(alignof(T), {buffer_.untyped_data()});
    return buffer_.element_count() ? static_cast<T*>(buffer_.untyped_data()) : nullptr;
  }
  int64_t bytes() const { return buffer_.size_bytes(); }
  int64_t instances() const { return product(0, axes_.instances); }
  int64_t rows() const { return product(axes_.instances, axes_.parts + 1); }
  // The size of an axis after the leading ones.
  int64_t size(int axis) const { return product(axes_.instances + axes_.parts + axis, 1); }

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
  int64_t product(int first_axis, int count) const {
    const auto first = buffer_.dimensions().begin() + first_axis;
    return std::accumulate(first, first + count, int64_t(1), std::multiplies());
  }

  ffi::AnyBuffer buffer_;
  LeadingAxes axes_;
};

struct Call {
  cudaStream_t stream;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  LeadingAxes axes = has("group_axes")
                         ? LeadingAxes{int(integer("group_axes")), int(integer("part_axes"))}
                         : LeadingAxes{};

  Tensor operand(size_t index) const { return {unwrap(operands.get<ffi::AnyBuffer>(index)), axes}; }
  Tensor result(size_t index) const { return {*unwrap(results.get<ffi::AnyBuffer>(index)), axes}; }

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

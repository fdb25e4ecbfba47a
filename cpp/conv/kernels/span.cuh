// Copies a span of positions from global to shared memory.
#pragma once

#include "conv/kernels/narrow_plan.h"
#include "device/math.cuh"

namespace seqops::conv {

extern __shared__ __align__(128) char narrow_shared[];

// A thread copies the same kBytes of every so many lines.
template <int kBytes>
class SpanCopier {
 public:
  // Otherwise no copy writes the rest of a granule that the channels do not fill.
  static constexpr bool kFillsGranules = kBytes == kVectorBytes;
  // Whether a span is read where it was copied to, so that two buffers take turns.
  static constexpr bool kInPlace = true;

  // The groups of `side` lie `group_channels` apart.
  __device__ SpanCopier(const Span& span, const Side& side, int group_channels, int first_group)
      : side_(side), step_(span.lines_at_once()), to_step_(step_ / span.stride * span.pitch()) {
    Digits digits{threadIdx.x};
    const int within = digits.take(2 * span.channels / kBytes) * kBytes;
    const int group = digits.take(span.groups);
    line_ = digits.rest, lines_ = line_ < step_ ? span.lines : 0;
    to_ = group * span.group_bytes() + span.offset(line_) + within;
    from_ =
        static_cast<const char*>(side.data) + 2 * (first_group + group) * group_channels + within;
  }

  // Starts copying a row's positions from `first` on, with zeros outside its length.
  __device__ void start(uint32_t to, int64_t row, int first, int first_channel = 0) const {
    const uint32_t length = side_.length(row);
    const char* from =
        from_ + 2 * ((row * side_.steps + first + line_) * side_.channels + first_channel);
    const int64_t from_step = int64_t(2 * step_) * side_.channels;
    to += to_;
#pragma unroll 4
    for (int line = line_; line < lines_; line += step_, from += from_step, to += to_step_)
      ptx::cp_async<kBytes>(to, from, uint32_t(first + line) < length);
  }

  // Ends the thread's share of the last copy, whose group the caller has committed.
  __device__ void finish(uint32_t) const { ptx::cp_async_wait_group<0>(); }

 private:
  const Side& side_;
  const int step_, to_step_;
  int line_, lines_, to_;
  const char* from_;
};

}  // namespace seqops::conv

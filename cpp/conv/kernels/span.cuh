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
      : span_(span), side_(side), is_in_chunks_(span.channels < group_channels) {
    Digits digits{threadIdx.x};
    const int within = digits.take(2 * span.channels / kBytes) * kBytes;
    const int group = digits.take(span.groups);
    line_ = digits.rest;
    to_ = group * span.group_bytes() + span.offset(line_) + within;
    from_ =
        static_cast<const char*>(side.data) + 2 * (first_group + group) * group_channels + within;
  }

  // Starts copying a row's positions from `first` on, with zeros outside its length. A copier
  // may leave out all but the first `needed`.
  __device__ void start(uint32_t to, int64_t row, int first, [[maybe_unused]] uint32_t needed,
                        int first_channel = 0) const {
    const uint32_t length = side_.length(row);
    const char* from =
        from_ + 2 * ((row * side_.steps + first + line_) * side_.channels + first_channel);
    if (line_ >= span_.lines_at_once()) return;
#pragma unroll
    for (int further = 0; further < span_.lines; further += span_.lines_at_once()) {
      if (line_ + further >= span_.lines) break;
      const uint32_t into = to + to_ + span_.offset(further);
      const char* own = from + int64_t(2 * further) * side_.channels;
      const bool real = uint32_t(first + line_ + further) < length;
      if (kBytes == kVectorBytes && is_in_chunks_) {
        ptx::cp_async_and_prefetch(into, own, real);
      } else {
        ptx::cp_async<kBytes>(into, own, real);
      }
    }
  }

  // Ends the thread's share of the last copy, whose group the caller has committed.
  __device__ void finish(uint32_t) const { ptx::cp_async_wait_group<0>(); }

 private:
  const Span span_;
  const Side& side_;
  const bool is_in_chunks_;  // another span soon wants the next channels
  int line_, to_;
  const char* from_;
};

}  // namespace seqops::conv

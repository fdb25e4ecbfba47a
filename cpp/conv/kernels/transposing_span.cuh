// Copies a span of positions from a side that is channels first, into the layout of span.cuh.
//
// cp.async cannot transpose, so it brings the channels as they lie into a second buffer. From there
// ldmatrix transposes them, if all channels lie alike within their vectors. Otherwise a lane
// gathers a granule of one line, and its neighbours the next lines.
#pragma once

#include "conv/kernels/span.cuh"

namespace seqops::conv {

class TransposingCopier {
 public:
  static constexpr bool kFillsGranules = true, kInPlace = false;

  __device__ TransposingCopier(const Span& span, const Side& side, int group_channels,
                               int first_group)
      : span_(span), side_(side), group_channels_(group_channels), first_group_(first_group) {}

  // A channel's copy starts with the vector in which position `first` lies.
  __device__ void start(uint32_t to, int64_t row, int first, uint32_t needed,
                        int first_channel = 0) {
    const int64_t origin =
        (row * side_.channels + first_group_ * group_channels_ + first_channel) * side_.steps;
    const int length = side_.length(row), vectors = span_.vectors_per_channel();
    staged_ = to, first_ = first, skew_ = origin + first, lines_ = min(needed, span_.lines);
    // Eight lanes take a channel, and so ask L2 for whole lines.
#pragma unroll 1
    for (uint32_t index = threadIdx.x / 8; index < span_.groups * span_.channels;
         index += kNarrowThreads / 8) {
      const int channel = index / span_.channels * group_channels_ + index % span_.channels;
      int at = first - skew_of(channel) + threadIdx.x % 8 * 8;
      const uint16_t* from =
          static_cast<const uint16_t*>(side_.data) + origin + int64_t(channel) * side_.steps + at;
#pragma unroll 2
      for (int v = threadIdx.x % 8; 8 * v < lines_ + 7; v += 8, at += 64, from += 64) {
        const int count = at > -8 ? min(max(length - at, 0), 8) : 0;
        ptx::cp_async_first(to + (index * vectors + v) * kVectorBytes, from, 2 * count);
      }
    }
  }

  // The whole block calls this, once it has committed the group of the last copy.
  __device__ void finish(uint32_t to) const {
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    // The warps share out the granules first, and then the lines.
    const int granules = span_.groups * span_.granules(), warp = threadIdx.x / 32;
    const int sharing = min(granules & -granules, kNarrowWarps), shift = __ffs(sharing) - 1;
#pragma unroll 1
    for (uint32_t index = warp & sharing - 1; index < granules; index += sharing) {
      const int group = index / span_.granules(), first = index % span_.granules() * kGranule;
      const uint32_t granule = to + group * span_.group_bytes() + 2 * first;
      const int line = (warp >> shift) * 32, step = kNarrowThreads >> shift;
      if (side_.steps % 8 == 0) {
        transpose(granule, group, first, line, step);
      } else {
        gather(granule, group, first, line + threadIdx.x % 32, step);
      }
    }
  }

 private:
  __device__ int skew_of(uint32_t channel) const { return (skew_ + channel * side_.steps) % 8; }

  // A whole warp takes 32 staged positions of one granule at a time, every `step` from `first` on.
  __device__ void transpose(uint32_t to, int group, int first_channel, int first, int step) const {
    const int lane = threadIdx.x % 32, skew = skew_ % 8, vectors = span_.vectors_per_channel();
    const int channel = group * span_.channels + min(first_channel + lane % 8, span_.channels - 1);
    const bool real =
        span_.channels % kGranule == 0 || first_channel + lane % 4 * 2 < span_.channels;
#pragma unroll 2
    for (int at = first; at < lines_ + skew; at += step) {
      const int vector = channel * vectors + min(at / 8 + lane / 8, vectors - 1);
      const uint4 pairs = ptx::ldmatrix_trans(staged_ + vector * kVectorBytes);
      const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t line = at + 8 * i + lane / 4 - skew;
        if (line < lines_)
          ptx::store_shared(to + span_.offset(line) + lane % 4 * 4, real ? words[i] : 0);
      }
    }
  }

  // Every so many lines of one granule. What lies before the row, or beyond the channels, is zero.
  __device__ void gather(uint32_t to, int group, int first_channel, int first_line,
                         int step) const {
    uint32_t from[kGranule];
#pragma unroll
    for (int c = 0, channel = first_channel; c < kGranule; ++c, ++channel) {
      from[c] = staged_ +
                (group * span_.channels + channel) * span_.vectors_per_channel() * kVectorBytes +
                2 * skew_of(group * group_channels_ + channel);
    }
#pragma unroll 2
    for (uint32_t line = first_line; line < lines_; line += step) {
      uint32_t words[4] = {};
#pragma unroll
      for (int c = 0; c < kGranule; c += 2) {
        if (first_ + int(line) < 0 ||
            (span_.channels % kGranule && first_channel + c >= span_.channels))
          break;
        words[c / 2] = __byte_perm(ptx::load_shared<uint16_t>(from[c] + 2 * line),
                                   ptx::load_shared<uint16_t>(from[c + 1] + 2 * line), 0x5410);
      }
      ptx::store_shared(to + span_.offset(line), uint4{words[0], words[1], words[2], words[3]});
    }
  }

  const Span span_;
  const Side& side_;
  const int group_channels_, first_group_;
  // Of the last copy. Only the lowest bits of the skew count.
  uint32_t staged_, skew_;
  int first_, lines_;
};

}  // namespace seqops::conv

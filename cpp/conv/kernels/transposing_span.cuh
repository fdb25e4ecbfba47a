// Copies a span of positions from a side that is channels first, into the layout of span.cuh.
//
// cp.async cannot transpose. So `start` only brings the span into L2, and `finish` takes it from
// there through registers. A lane reads a granule of one line, and its neighbours the next lines.
#pragma once

#include "conv/kernels/span.cuh"

namespace seqops::conv {

// For a span of kChannels and kStride.
template <int kChannels, int kStride>
class TransposingCopier {
  static constexpr int kLinesAtOnce = 2;  // of a lane, which has no registers for more

 public:
  static constexpr bool kFillsGranules = true;

  __device__ TransposingCopier(const Span& span, const Side& side, int group_channels,
                               int first_group)
      : span_{span.groups, kChannels, span.lines, kStride},
        side_(side),
        group_channels_(group_channels),
        first_group_(first_group) {}

  __device__ void start(uint32_t to, int64_t row, int first, int first_channel = 0) {
    const int64_t channel = row * side_.channels + first_group_ * group_channels_ + first_channel;
    from_ = static_cast<const uint16_t*>(side_.data) + channel * side_.steps;
    to_ = to, first_ = first, length_ = side_.length(row);
    // L2 fetches 64 bytes at a time.
    const uint32_t pieces = ceil_div(span_.lines, 32) + 1;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < span_.groups * span_.channels * pieces;
         i += kNarrowThreads) {
      Digits digits{i};
      const uint32_t position = first + min(32 * digits.take(pieces), span_.lines - 1);
      const int within = digits.take(span_.channels);
      if (position < length_) ptx::prefetch_to_l2(sequence(digits.rest, within) + position);
    }
  }

  __device__ void finish() {
    if (!from_) return;
    // The warps share out the granules first, and then the lines.
    const int granules = span_.groups * span_.granules(), warp = threadIdx.x / 32;
    const int sharing = min(granules & -granules, kNarrowWarps), shift = __ffs(sharing) - 1;
    const int step = kLinesAtOnce * kNarrowThreads >> shift;
#pragma unroll 1
    for (uint32_t index = warp & sharing - 1; index < granules; index += sharing) {
      const int group = index / span_.granules(), granule = index % span_.granules();
      const uint16_t* from = sequence(group, granule * kGranule) + first_;
      const uint32_t to = to_ + group * span_.group_bytes() + granule * kVectorBytes;
#pragma unroll 1
      for (int line = (warp >> shift) * kLinesAtOnce * 32 + threadIdx.x % 32; line < span_.lines;
           line += step)
        copy(to, from + line, kChannels - granule * kGranule, line);
    }
    from_ = nullptr;
  }

 private:
  __device__ const uint16_t* sequence(int group, int channel) const {
    return from_ + int64_t(group * group_channels_ + channel) * side_.steps;
  }

  // Channels beyond the first `channels` become zeros.
  __device__ void copy(uint32_t to, const uint16_t* from, int channels, uint32_t line) const {
    uint32_t elements[kLinesAtOnce][kGranule];
#pragma unroll
    for (int c = 0; c < kGranule; ++c, from = ptx::base_pointer(from + side_.steps)) {
#pragma unroll
      for (int i = 0; i < kLinesAtOnce; ++i) {
        const bool inside = line + 32 * i < span_.lines && first_ + line + 32 * i < length_;
        elements[i][c] = inside && (kChannels % kGranule == 0 || c < channels) ? from[32 * i] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kLinesAtOnce; ++i, line += 32) {
      const auto pair = [&](int c) {
        return __byte_perm(elements[i][c], elements[i][c + 1], 0x5410);
      };
      if (line < span_.lines)
        ptx::store_shared(to + span_.offset(line), uint4{pair(0), pair(2), pair(4), pair(6)});
    }
  }

  const Span span_;
  const Side& side_;
  const int group_channels_, first_group_;
  // The copy that has been started, if any.
  const uint16_t* from_ = nullptr;
  uint32_t to_, length_;
  int first_;
};

}  // namespace seqops::conv

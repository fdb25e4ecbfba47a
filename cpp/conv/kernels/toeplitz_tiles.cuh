// What the tensor-core depthwise kernels share. They serve 16-bit data with a stride of 1, where
// many taps would leave the sliding window bound by arithmetic.
//
// A 32-bit word holds two channels at one position, so eight positions of a pair of channels make
// K of one mma.sync. Half of each MMA is spent on keeping the two apart. A block takes
// 64 channels, eight to a warp, and a tile of positions that lie a dilation apart.
#pragma once

#include "conv/kernels/epilogue.cuh"
#include "conv/kernels/toeplitz_sizes.h"

namespace seqops::conv::toeplitz {

// The same problem, with these sizes known to the compiler. The kernels have no registers for them.
template <int kAllChannels, int kDilation>
__device__ inline Problem with_sizes(Problem p) {
  p.input.channels = p.output.channels = kAllChannels, p.dilation = kDilation;
  return p;
}

// Where a line's 16 bytes for `warp` lie. A quarter of a warp reads four neighbouring lines of two
// strips, or two neighbouring lines of four strips two apart; each meets every bank once.
__device__ inline int place(int line, int warp) {
  const int strip = line / kStrip;
  return line * 128 + (warp ^ line % 4 ^ strip % 2 * 4 ^ strip & 6) * 16;
}

// kThreads threads start copying kLines positions of one example, with zeros outside its length.
template <int kLines, class Element>
__device__ inline void fill(uint32_t to, const Side& side, int64_t row, int first_channel,
                            int first, int dilation) {
  const int chunk = threadIdx.x % 8, channel = first_channel + 8 * chunk;
  const uint32_t length = channel < side.channels ? side.length(row) : 0;
  const int line = threadIdx.x % kThreads / 8;
  int position = first + line * dilation;
  const Element* from = static_cast<const Element*>(side.data) +
                        (row * side.steps + position) * side.channels + channel;
#pragma unroll
  for (int pass = 0; pass < kLines / 32; ++pass) {
    ptx::cp_async(to + place(32 * pass + line, chunk), from, uint32_t(position) < length);
    position += 32 * dilation, from += int64_t(32 * dilation) * side.channels;
  }
}

// The channels, and the split of one instance's tiles, that this block takes.
struct Share {
  int first_channel, split, instance;

  __device__ Share(const Problem& p, int splits, unsigned block = blockIdx.x) {
    Digits digits{block};
    first_channel = digits.take(ceil_div(p.input.channels, kChannels)) * kChannels;
    split = digits.take(splits), instance = digits.rest;
  }
  // The first of the warp's eight.
  __device__ int warp_channel() const { return first_channel + threadIdx.x % kThreads / 32 * 8; }
};

// A block's walk through its split of all examples' tiles.
struct Walk {
  int64_t row;
  int start, phase, left;
  const int positions, dilation;

  __device__ Walk(const Problem& p, int positions, const Share& share, int splits)
      : positions(positions), dilation(p.dilation) {
    const int tiles = tile_count(positions, dilation);
    const int64_t all = int64_t(p.rows) * tiles, count = ceil_div(all, splits),
                  begin = count * share.split;
    const int tile = begin % tiles;
    row = int64_t(share.instance) * p.rows + begin / tiles, left = std::min(count, all - begin);
    phase = tile % dilation, start = (tile - phase) * kTile;
  }
  __device__ int first() const { return start + phase; }
  __device__ void next() {
    if (--left, ++phase == dilation) phase = 0, start += dilation * kTile;
    if (start >= positions) start = 0, ++row;
  }
};

}  // namespace seqops::conv::toeplitz

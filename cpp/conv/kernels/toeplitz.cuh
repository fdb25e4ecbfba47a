// What the tensor-core depthwise kernels share. They serve 16-bit data with a stride of 1, where
// many taps would leave the sliding window bound by arithmetic.
//
// A 32-bit word holds two channels at one position, so eight positions of a pair of channels make
// K of one mma.sync. Half of each MMA is spent on keeping the two apart. A block takes
// 64 channels, eight to a warp, and a tile of positions that lie a dilation apart.
#pragma once

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv::toeplitz {

constexpr int kThreads = 256, kChannels = 64, kPairs = 4;
// Eight positions and kMostTaps taps span kSteps runs of eight.
constexpr int kSteps = 5, kMostTaps = 8 * kSteps - 7;
// A tile is eight strips, which are the columns or K of an MMA.
constexpr int kStrip = 16, kTile = 8 * kStrip, kWindow = kTile + 8 * (kSteps - 1);

inline bool serves(const Problem& p) {
  return element_bytes(p.format) == 2 && p.stride == 1 && !p.starts && p.taps > 8 &&
         p.taps <= kMostTaps && p.input.channels % 8 == 0 &&
         p.output.steps / p.dilation >= kTile / 2 && p.dilation <= 1 << 16 &&
         device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) >= 160 * 1024;
}

constexpr int kWindowBytes = kWindow * 128, kTileBytes = kTile * 128;

// How far a tile's window starts before it.
constexpr int reach_behind(const Problem& p, bool transposed) {
  return transposed ? (p.taps - 1) * p.dilation - p.padding : p.padding;
}

constexpr int tile_count(int positions, int dilation) {
  return dilation * ceil_div(ceil_div(positions, dilation), kTile);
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

void run(const Problem& problem, const Pass& pass, cudaStream_t stream);
// Needs `reach_behind(problem, true) >= 0`. `input_gradient` may be null.
void gradients(const Problem& problem, const WeightSums& sums, const void* weights,
               void* input_gradient, cudaStream_t stream);

}  // namespace seqops::conv::toeplitz

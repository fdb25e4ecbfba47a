// The slow way through a depthwise pass, for data that is not finite.
//
// On tensor cores an infinity or NaN also meets the zeros around the band, and so turns a whole
// strip of two channels into NaN. A warp that finds one computes its eight channels again here,
// after the block's last store, from only the inputs that each output reads.
#pragma once

#include "conv/kernels/toeplitz_tiles.cuh"

namespace seqops::conv::toeplitz {

// The same object, through a pointer that the compiler cannot trace. Otherwise what a redo has in
// common with the kernel's start would stay in registers all through the main loop.
template <class T>
__device__ const T& afresh(const T& object) {
  return *reinterpret_cast<const T*>(ptx::kept(reinterpret_cast<uintptr_t>(&object)));
}

// Writes `channel` and the next seven in all the tiles of `walk`.
template <class Element>
__device__ void redo_pass(const Problem& p, const Pass& pass, const Side& write, int instance,
                          int channel, Walk walk) {
  const Side& read = pass.transposed ? p.output : p.input;
  const int channels = read.channels, behind = reach_behind(p, pass.transposed);
  const auto load = [&](const void* data, int64_t line) {
    return WidePack<Element>::load(static_cast<const Element*>(data) + line * channels + channel);
  };
  for (; walk.left > 0; walk.next()) {
#pragma unroll 1
    for (int line = threadIdx.x % 32; line < kTile; line += 32) {
      const int t = walk.first() + line * p.dilation, length = read.length(walk.row);
      if (t >= write.steps) break;
      float sums[2 * kPairs] = {};
      if (pass.bias) load_into(sums, pass.bias + int64_t(instance) * channels + channel);
#pragma unroll 1
      for (int tap = 0; tap < p.taps; ++tap) {
        const int position = t - behind + tap * p.dilation;
        if (position < 0 || position >= length) continue;
        const auto inputs = load(read.data, walk.row * read.steps + position);
        const auto weights = load(
            pass.weights, int64_t(instance) * p.taps + (pass.transposed ? p.taps - 1 - tap : tap));
#pragma unroll
        for (int c = 0; c < 2 * kPairs; ++c) sums[c] = fmaf(weights[c], inputs[c], sums[c]);
      }
      finish<Element>(pass, write.data, (walk.row * write.steps + t) * channels + channel,
                      t < write.length(walk.row), sums);
    }
  }
}

}  // namespace seqops::conv::toeplitz

// What the depthwise kernels share: a sliding window in registers.
//
// A thread takes a few channels, a run of positions and a run of taps, spaced so that position r
// and tap j meet element r + j of one window. For that, output positions lie `output_step` apart,
// taps `tap_step` apart and input positions `input_step` apart, whatever the stride and the
// dilation.
#pragma once

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {

template <class Element_, int kWidth_, int kTaps_, int kRun_, bool kStarts_>
struct Window {
  using Element = Element_;
  static constexpr int kWidth = kWidth_, kTaps = kTaps_, kRun = kRun_, kSize = kRun + kTaps - 1;
  static constexpr bool kStarts = kStarts_;
  using Packed = Pack<Element, kWidth>;
};

// The first position of run `index`, among runs of `run` positions that lie `step` apart.
constexpr uint32_t run_start(uint32_t index, uint32_t step, int run) {
  return index / step * step * run + index % step;
}

// Loads positions `first`, `first + step` and so on of one example, with zeros outside its length.
template <class Packed, int kCount, class Element>
__device__ inline void load_run(Packed (&run)[kCount], const Element* example, int channels,
                                int length, int first, int step) {
  const Element* at = example + int64_t(first) * channels;
  const int64_t stride = int64_t(step) * channels;
#pragma unroll
  for (int i = 0; i < kCount; ++i, at += stride) {
    run[i] = uint32_t(first + i * step) < length ? Packed::load(at) : Packed{};
  }
}

// The same for the starts of output positions.
template <int kCount>
__device__ inline void load_starts(int (&starts)[kCount], const Problem& p, int64_t row, int first,
                                   int step) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t t = first + i * step;
    starts[i] = t < p.output.steps ? p.starts[row * p.output.steps + t] : 0;
  }
}

}  // namespace seqops::conv

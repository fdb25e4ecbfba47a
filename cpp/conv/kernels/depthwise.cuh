// What the depthwise kernels share: a sliding window in registers.
//
// A thread takes a few channels, a run of positions and a run of taps, spaced so that position r
// and tap j meet element r + j of one window. For that, output positions lie `output_step` apart,
// taps `tap_step` apart and input positions `input_step` apart, whatever the stride and the
// dilation.
#pragma once

#include <numeric>

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {

constexpr int kDepthwiseThreads = 256;

template <class Element_, int kWidth_, int kTaps_, int kRun_, bool kStarts_ = false>
struct Window {
  using Element = Element_;
  static constexpr int kWidth = kWidth_, kTaps = kTaps_, kRun = kRun_, kSize = kRun + kTaps - 1;
  static constexpr bool kStarts = kStarts_;
  using Packed = Pack<Element, kWidth>;
};

// Calls `function` with the Window for a problem. Few taps are bound by memory and take wide
// accesses, and many by arithmetic and take long runs.
template <class Function>
void with_window(const Problem& p, Function function) {
  with_element(p.format, [&]<class Element>(Element) {
    const int channels = p.input.channels,
              taps = ceil_div(p.taps, p.stride / std::gcd(p.stride, p.dilation));
    if (p.starts) {
      channels % 4 ? function(Window<Element, 1, 4, 8, true>{})
                   : function(Window<Element, 4, 4, 8, true>{});
    } else if (channels % 2 == 0 && taps > 8) {
      function(Window<Element, 2, 16, 16>{});
    } else {
      channels % 4 ? function(Window<Element, 1, 4, 8>{}) : function(Window<Element, 4, 4, 8>{});
    }
  });
}

struct Spacing {
  int output_step, tap_step;
  int64_t input_step;
  int lanes, channel_tiles;  // a block's threads along channels, and how many blocks that takes

  Spacing(const Problem& p, int width) {
    const int common = std::gcd(p.stride, p.dilation);
    output_step = p.dilation / common, tap_step = p.stride / common,
    input_step = int64_t(output_step) * p.stride;
    for (lanes = 1; lanes < 64 && lanes * width < p.input.channels;) lanes *= 2;
    channel_tiles = ceil_div(p.input.channels, lanes * width);
  }
};

// How many runs of `run` positions, `step` apart, cover `positions`; and where one of them starts.
constexpr int64_t run_count(int64_t positions, int64_t step, int run) {
  return std::min(step, positions) * ceil_div(positions, step * run);
}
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

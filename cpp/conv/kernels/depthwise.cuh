// A depthwise pass, forward or transposed.
#pragma once

#include "conv/kernels/window.cuh"

namespace seqops::conv {

// Few taps in 16 bits need few registers, and more loads in flight to fill the memory's bandwidth.
template <class W>
constexpr int kBlocksAtOnce =
    W::kTaps == 4 && sizeof(typename W::Element) == 2 && !W::kStarts ? 3 : 2;

template <class W, bool kTransposed, Activation kActivation>
__global__ __launch_bounds__(kDepthwiseThreads, kBlocksAtOnce<W>) void depthwise_convolution(
    const __grid_constant__ DepthwiseArguments arguments) {
  const Problem& p = arguments.problem;
  const Pass pass = specialised<kActivation>(arguments.pass);
  const Spacing& spacing = arguments.spacing;
  const int runs = arguments.runs, run_tiles = arguments.run_tiles;
  using Element = typename W::Element;
  const Side &read = kTransposed ? p.output : p.input, &write = kTransposed ? p.input : p.output;
  const int channels = read.channels, input_step = spacing.input_step;
  const int read_step = kTransposed ? spacing.output_step : input_step,
            write_step = kTransposed ? input_step : spacing.output_step;
  Digits digits{blockIdx.x};
  const int channel =
      (digits.take(spacing.channel_tiles) * spacing.lanes + (threadIdx.x & spacing.lanes - 1)) *
      W::kWidth;
  const int64_t index = (int64_t(digits.take(run_tiles)) * kDepthwiseThreads + threadIdx.x) >>
                        (__ffs(spacing.lanes) - 1);
  if (channel >= channels || index >= int64_t(runs) * p.rows) return;
  const int instance = digits.rest, example = index >> 32 ? index / runs : uint32_t(index) / runs;
  const int first = run_start(index - int64_t(example) * runs, write_step, W::kRun);
  const int64_t row = int64_t(instance) * p.rows + example;
  const Element* from =
      static_cast<const Element*>(read.data) + row * read.steps * channels + channel;
  const Element* weights =
      static_cast<const Element*>(pass.weights) + int64_t(instance) * p.taps * channels + channel;
  const int read_length = read.length(row), write_length = write.length(row);

  float sums[W::kRun][W::kWidth], bias[W::kWidth] = {};
  if (pass.bias) load_into(bias, pass.bias + int64_t(instance) * channels + channel);
#pragma unroll
  for (int i = 0; i < W::kRun * W::kWidth; ++i)
    sums[i / W::kWidth][i % W::kWidth] = bias[i % W::kWidth];

  for (int phase = 0; phase < min(spacing.tap_step, p.taps) && first < write_length; ++phase) {
    // Transposed, the window starts at the last tap, and only one phase meets these positions.
    int left = p.taps, tap = phase;
    if (p.stride > 1) left = ceil_div(p.taps - phase, spacing.tap_step);
    if (kTransposed) tap += (left - 1) * spacing.tap_step;
    int position = kTransposed ? first + p.padding - tap * p.dilation
                               : first * p.stride + tap * p.dilation - p.padding;
    if (kTransposed && p.stride > 1) {
      if (position % p.stride) continue;
      position /= p.stride;
    }
    const int tap_step = kTransposed ? -spacing.tap_step : spacing.tap_step;
#pragma unroll 1
    for (; left > 0;
         left -= W::kTaps, tap += W::kTaps * tap_step, position += W::kTaps * read_step) {
      typename W::Packed window[W::kSize], taps[W::kTaps];
      load_run(window, from, channels, read_length, position, read_step);
      load_run(taps, weights, channels, p.taps, tap, tap_step);
      int starts[kTransposed ? W::kSize : W::kRun];
      if constexpr (W::kStarts)
        load_starts(starts, p, row, kTransposed ? position : first, spacing.output_step);
      float values[W::kSize][W::kWidth];
#pragma unroll
      for (int i = 0; i < W::kRun - 1; ++i) window[i].unpack(values[i]);
#pragma unroll
      for (int j = 0; j < W::kTaps; ++j) {
        if (j >= left) break;
        window[W::kRun - 1 + j].unpack(values[W::kRun - 1 + j]);
#pragma unroll
        for (int r = 0; r < W::kRun; ++r) {
          if constexpr (W::kStarts) {
            if (kTransposed ? first + r * input_step < starts[r + j]
                            : position + (r + j) * input_step < starts[r])
              continue;
          }
#pragma unroll
          for (int c = 0; c < W::kWidth; ++c)
            sums[r][c] = fmaf(taps[j][c], values[r + j][c], sums[r][c]);
        }
      }
    }
  }

  int64_t at = (row * write.steps + first) * channels + channel;
  const int64_t stride = int64_t(write_step) * channels;
  // The common cases have a path without a branch per position.
  const bool silu = !kTransposed && pass.activation == Activation::kSilu && !pass.before_activation;
  if ((silu || pass.activation == Activation::kNone) &&
      first + (W::kRun - 1) * write_step < write_length) {
    if (silu) {
#pragma unroll
      for (auto& sum : sums) activate<sizeof(Element) == 4>(Activation::kSilu, sum);
    }
#pragma unroll
    for (int r = 0; r < W::kRun; ++r, at += stride)
      store_as(static_cast<Element*>(write.data) + at, sums[r]);
    return;
  }
#pragma unroll
  for (int r = 0; r < W::kRun; ++r, at += stride) {
    const int t = first + r * write_step;
    if (t < write.steps) finish<Element>(pass, write.data, at, t < write_length, sums[r]);
  }
}

}  // namespace seqops::conv

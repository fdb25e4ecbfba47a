// im2col and col2im: lays out the windows of an input side with few channels, such as raw audio,
// and adds them back up. The windows are a small fraction of the output, and a GEMM of one tap then
// does the rest.
#pragma once

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {

// A thread writes 16 bytes of one window.
template <class Element>
__global__ __launch_bounds__(kIm2colThreads) void im2col(
    const __grid_constant__ PassArguments arguments) {
  const Problem& p = arguments.problem;
  const int tiles = arguments.parts;
  const int per_window = p.output.channels / kWide<Element>, channels = p.input.channels;
  const int64_t row = blockIdx.x / tiles,
                index = int64_t(blockIdx.x % tiles) * kIm2colThreads + threadIdx.x;
  const int t = index >> 32 ? index / per_window : uint32_t(index) / per_window;
  if (t >= p.output.steps) return;
  const int column = (index - int64_t(t) * per_window) * kWide<Element>;
  const int begin = p.starts ? max(p.starts[row * p.output.steps + t], 0) : 0,
            end = p.input.length(row);
  const Element* from = static_cast<const Element*>(p.input.data) + row * p.input.steps * channels;
  float values[kWide<Element>];
  int tap = column / channels, channel = column % channels;
#pragma unroll
  for (float& value : values) {
    const int position = t * p.stride + tap * p.dilation - p.padding;
    const bool inside = tap < p.taps && position >= begin && position < end;
    value = inside ? float(from[int64_t(position) * channels + channel]) : 0.f;
    if (++channel == channels) channel = 0, ++tap;
  }
  store_as(static_cast<Element*>(p.output.data) + (row * p.output.steps + t) * p.output.channels +
               column,
           values);
}

// A thread writes one input position.
template <class Element>
__global__ __launch_bounds__(kIm2colThreads) void col2im(
    const __grid_constant__ PassArguments arguments) {
  const Problem& p = arguments.problem;
  const Pass& pass = arguments.pass;
  const int tiles = arguments.parts;
  const int64_t row = blockIdx.x / tiles;
  const int position = blockIdx.x % tiles * kIm2colThreads + threadIdx.x,
            channels = p.input.channels;
  if (position >= p.input.steps) return;
  const int reach = position + p.padding, length = p.output.length(row);
  const Element* from =
      static_cast<const Element*>(p.output.data) + row * p.output.steps * p.output.channels;
  for (int channel = 0; channel < channels; ++channel) {
    float sum[1] = {pass.bias ? pass.bias[row / p.rows * channels + channel] : 0.f};
    const auto add = [&](int t, int tap) {
      if (t >= length || (p.starts && position < p.starts[row * p.output.steps + t])) return;
      sum[0] += float(from[int64_t(t) * p.output.channels + tap * channels + channel]);
    };
    if (p.dilation == 1) {
      for (int t = reach / p.stride, tap = reach % p.stride; t >= 0 && tap < p.taps;
           --t, tap += p.stride)
        add(t, tap);
    } else {
      for (int tap = 0, rest = reach; tap < p.taps && rest >= 0; ++tap, rest -= p.dilation) {
        if (rest % p.stride == 0) add(rest / p.stride, tap);
      }
    }
    finish<Element>(pass, p.input.data, (row * p.input.steps + position) * channels + channel,
                    position < p.input.length(row), sum);
  }
}

}  // namespace seqops::conv

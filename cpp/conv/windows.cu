// Lays out the windows of a near side with few channels, such as raw audio, and adds them back up.
// The windows are a small fraction of the output, and a product of one tap then does the rest.
#include "conv/epilogue.cuh"

namespace seqops::conv {
namespace {

constexpr int kThreads = 256;

// A thread writes 16 bytes of one window.
template <class Element>
__global__ __launch_bounds__(kThreads) void unfold_windows(const __grid_constant__ Problem p,
                                                           int tiles) {
  const int per_window = p.far.channels / kWide<Element>, channels = p.near.channels;
  const int64_t row = blockIdx.x / tiles,
                index = int64_t(blockIdx.x % tiles) * kThreads + threadIdx.x;
  const int t = index >> 32 ? index / per_window : uint32_t(index) / per_window;
  if (t >= p.far.steps) return;
  const int column = (index - int64_t(t) * per_window) * kWide<Element>;
  const int begin = p.starts ? max(p.starts[row * p.far.steps + t], 0) : 0,
            end = p.near.length(row);
  const Element* from = static_cast<const Element*>(p.near.data) + row * p.near.steps * channels;
  float values[kWide<Element>];
  int tap = column / channels, channel = column % channels;
#pragma unroll
  for (float& value : values) {
    const int position = t * p.stride + tap * p.dilation - p.padding;
    const bool inside = tap < p.taps && position >= begin && position < end;
    value = inside ? float(from[int64_t(position) * channels + channel]) : 0.f;
    if (++channel == channels) channel = 0, ++tap;
  }
  store_as(static_cast<Element*>(p.far.data) + (row * p.far.steps + t) * p.far.channels + column,
           values);
}

// A thread writes one near position.
template <class Element>
__global__ __launch_bounds__(kThreads) void fold_windows(const __grid_constant__ Problem p,
                                                         const __grid_constant__ Pass pass,
                                                         int tiles) {
  const int64_t row = blockIdx.x / tiles;
  const int position = blockIdx.x % tiles * kThreads + threadIdx.x, channels = p.near.channels;
  if (position >= p.near.steps) return;
  const int reach = position + p.padding, length = p.far.length(row);
  const Element* from =
      static_cast<const Element*>(p.far.data) + row * p.far.steps * p.far.channels;
  for (int channel = 0; channel < channels; ++channel) {
    float sum[1] = {pass.bias ? pass.bias[row / p.rows * channels + channel] : 0.f};
    const auto add = [&](int t, int tap) {
      if (t >= length || (p.starts && position < p.starts[row * p.far.steps + t])) return;
      sum[0] += float(from[int64_t(t) * p.far.channels + tap * channels + channel]);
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
    finish<Element>(pass, p.near.data, (row * p.near.steps + position) * channels + channel,
                    position < p.near.length(row), sum);
  }
}

}  // namespace

void run_windows(const Problem& p, const Pass& pass, cudaStream_t stream) {
  if (!pass.transposed) require_aligned(16, {p.far.data});
  with_element(p.format, [&]<class Element>(Element) {
    const int64_t threads =
        pass.transposed ? p.near.steps : int64_t(p.far.steps) * p.far.channels / kWide<Element>;
    const int tiles = grid_size(ceil_div(threads, kThreads));
    const Grid grid{grid_size(int64_t(p.groups) * p.rows * tiles), kThreads};
    pass.transposed ? launch(fold_windows<Element>, grid, stream, p, pass, tiles)
                    : launch(unfold_windows<Element>, grid, stream, p, tiles);
  });
}

}  // namespace seqops::conv

// The gradients of a depthwise convolution's weights and bias. A thread keeps the sums for one run
// of taps while it walks through its slice of the batch. With few taps that run is all of them, and
// the same window of far gradients also gives the near side's gradient. A wider window of the near
// side then gives the activation's input again, which is cheaper than saving it.
#include "conv/depthwise.cuh"
#include "conv/tap_gradient.cuh"
#include "conv/toeplitz.cuh"

namespace seqops::conv {
namespace {

enum class Fusion { kNone, kNearGradient, kActivation };

template <class W, Fusion kFusion>
__global__ __launch_bounds__(kDepthwiseThreads, 2) void depthwise_weight_gradient(
    const __grid_constant__ Problem p, const WeightSums out, const Spacing spacing, int runs,
    int tap_runs, const NearGradient fused) {
  using Element = typename W::Element;
  constexpr bool kFused = kFusion != Fusion::kNone, kActivated = kFusion == Fusion::kActivation;
  constexpr int kHalo = kActivated ? W::kTaps - 1 : 0;
  __shared__ float partial[W::kTaps + 1][kDepthwiseThreads * W::kWidth];
  const int channels = p.near.channels, near_step = spacing.near_step, lanes = spacing.lanes;
  Digits digits{blockIdx.x};
  const int phase = digits.take(min(spacing.tap_step, p.taps));
  const int first_tap = phase + digits.take(tap_runs) * W::kTaps * spacing.tap_step;
  const int first_channel = digits.take(spacing.channel_tiles) * lanes * W::kWidth;
  const int slice = digits.take(out.slices), group = digits.rest;
  const int channel = first_channel + threadIdx.x % lanes * W::kWidth,
            walkers = kDepthwiseThreads / lanes;
  const int taps = ceil_div(max(p.taps - first_tap, 0), spacing.tap_step);

  typename W::Packed kernel[W::kTaps];
  float bias[W::kWidth] = {};
  if (kFused && channel < channels) {
    const Element* weights = static_cast<const Element*>(fused.pass.weights);
    load_run(kernel, weights + int64_t(group) * p.taps * channels + channel, channels, p.taps, 0,
             1);
    if (kActivated && fused.pass.bias)
      load_into(bias, fused.pass.bias + int64_t(group) * channels + channel);
  }
  float sums[W::kTaps + 1][W::kWidth] = {};
  // The slices interleave and start at the end, which the kernel before has left in L2.
  const int64_t last = int64_t(p.rows) * runs - 1 - slice * walkers - threadIdx.x / lanes;
  const auto near_of = [&](int far) { return far * p.stride + first_tap * p.dilation - p.padding; };
  const int back_rows = out.slices * walkers / runs, back_runs = out.slices * walkers % runs;
#pragma unroll 1
  for (int example = last < 0 || channel >= channels ? -1 : last / runs, run = last % runs;
       example >= 0;
       run -= back_runs, example -= back_rows + (run < 0), run += run < 0 ? runs : 0) {
    const int64_t row = int64_t(group) * p.rows + example;
    // Near position r meets far position r + kTaps - 1 - j of the window through tap j of the run.
    const int far = run_start(run, spacing.far_step, W::kRun), near = near_of(far);
    const int first_far = far - (W::kTaps - 1) * spacing.far_step, near_length = p.near.length(row);
    const int64_t origin = row * p.near.steps * channels + channel;
    typename W::Packed window[W::kSize], inputs[W::kRun + 2 * kHalo];
    load_run(window,
             static_cast<const Element*>(p.far.data) + row * p.far.steps * channels + channel,
             channels, p.far.length(row), first_far, spacing.far_step);
    load_run(inputs, static_cast<const Element*>(p.near.data) + origin, channels, near_length,
             near - kHalo * near_step, near_step);
    int starts[W::kSize];
    if constexpr (W::kStarts) load_starts(starts, p, row, first_far, spacing.far_step);

    float values[W::kSize][W::kWidth];
    const auto unpack = [&](int i) {
      window[i].unpack(values[i]);
      if constexpr (kActivated) {
        float before[W::kWidth];
#pragma unroll
        for (int c = 0; c < W::kWidth; ++c) before[c] = bias[c];
#pragma unroll
        for (int j = 0; j < W::kTaps; ++j) {
          bool meets = j < taps;
          if constexpr (W::kStarts) meets &= near + (i + j - kHalo) * near_step >= starts[i];
#pragma unroll
          for (int c = 0; c < W::kWidth; ++c)
            if (meets) before[c] = fmaf(kernel[j][c], inputs[i + j][c], before[c]);
        }
        through<sizeof(Element) == 4>(fused.pass.activation, before, values[i]);
      }
    };
#pragma unroll
    for (int i = 0; i < W::kTaps - 1; ++i) unpack(i);
    Element* to = static_cast<Element*>(fused.data) + origin + int64_t(near) * channels;
#pragma unroll
    for (int r = 0; r < W::kRun; ++r, to += int64_t(near_step) * channels) {
      const int last = r + W::kTaps - 1, position = near + r * near_step;
      unpack(last);
      float gradient[W::kWidth] = {};
#pragma unroll
      for (int j = 0; j < W::kTaps; ++j) {
        if constexpr (W::kStarts) {
          if (position < starts[last - j]) continue;
        }
#pragma unroll
        for (int c = 0; c < W::kWidth; ++c) {
          sums[j][c] = fmaf(inputs[kHalo + r][c], values[last - j][c], sums[j][c]);
          if (kFused && j < taps)
            gradient[c] = fmaf(kernel[j][c], values[last - j][c], gradient[c]);
        }
      }
#pragma unroll
      for (int c = 0; c < W::kWidth; ++c) sums[W::kTaps][c] += values[last][c];
      if (kFused && uint32_t(position) < p.near.steps) {
        (position < near_length ? W::Packed::of(gradient) : typename W::Packed{}).store(to);
      }
    }
  }

  bool has_nan = false;
#pragma unroll
  for (int j = 0; j <= W::kTaps; ++j) {
#pragma unroll
    for (int c = 0; c < W::kWidth; ++c) {
      partial[j][threadIdx.x * W::kWidth + c] = sums[j][c];
      has_nan |= isnan(sums[j][c]);
    }
  }
  // Through an activation, a NaN that any tap reads reaches the gradients of them all.
  if (has_nan && !kActivated) {
#pragma unroll 1
    for (int i = 0; i < min(taps, W::kTaps) * W::kWidth; ++i) {
      const int j = i / W::kWidth, c = i % W::kWidth;
      float& sum = partial[j][threadIdx.x * W::kWidth + c];
      if (!isnan(sum)) continue;
      sum = 0.f;
      for (int64_t at = last; at >= 0 && !isnan(sum); at -= out.slices * walkers) {
        sum += tap_gradient<Element>(
            p, int64_t(group) * p.rows + at / runs, channel + c, first_tap + j * spacing.tap_step,
            near_of(run_start(at % runs, spacing.far_step, W::kRun)), near_step, W::kRun);
      }
    }
  }
  __syncthreads();
  const int width = lanes * W::kWidth;
  for (int i = threadIdx.x; i < (W::kTaps + 1) * width; i += kDepthwiseThreads) {
    const int j = i / width, c = i % width,
              line = j == W::kTaps ? p.taps : first_tap + j * spacing.tap_step;
    if (first_channel + c >= channels || (j == W::kTaps ? first_tap > 0 : j >= taps)) continue;
    float total = 0.f;
    for (int walker = 0; walker < walkers; ++walker) total += partial[j][walker * width + c];
    out.data[((int64_t(group) * out.slices + slice) * (p.taps + 1) + line) * channels +
             first_channel + c] = total;
  }
}

template <class W, Fusion kFusion>
void launch_gradient(const Problem& p, const WeightSums& sums, const NearGradient& near,
                     cudaStream_t stream) {
  require_aligned_channels(p, kFusion == Fusion::kNone ? Pass{} : near.pass, W::kWidth);
  require_aligned(sizeof(typename W::Packed), {near.data});
  const Spacing spacing(p, W::kWidth);
  const int phases = std::min(spacing.tap_step, p.taps), taps = ceil_div(p.taps, spacing.tap_step);
  // The later taps of a run reach past the last far position.
  int64_t positions = p.far.steps + int64_t(std::min(taps, W::kTaps) - 1) * spacing.far_step;
  if (kFusion != Fusion::kNone) positions = std::max<int64_t>(positions, p.near.steps + p.padding);
  const int tap_runs = ceil_div(taps, W::kTaps);
  const int64_t blocks =
      int64_t(p.groups) * sums.slices * spacing.channel_tiles * tap_runs * phases;
  launch(depthwise_weight_gradient<W, kFusion>, {grid_size(blocks), kDepthwiseThreads}, stream, p,
         sums, spacing, run_count(positions, spacing.far_step, W::kRun), tap_runs, near);
}

}  // namespace

void depthwise_gradients(const Problem& p, const WeightSums& sums, const NearGradient& near,
                         cudaStream_t stream) {
  const bool fuses = near.data && p.stride == 1 && p.taps <= 4;
  const bool activated = near.pass.activation != Activation::kNone;
  if (activated && !(fuses && p.near.channels % 4 == 0))
    throw std::runtime_error("this activation's gradient cannot be fused");
  if (toeplitz::serves(p) && toeplitz::reach_behind(p, true) >= 0)
    return toeplitz::gradients(p, sums, near.pass.weights, near.data, stream);
  if (near.data && !fuses) {
    Problem back = p;
    back.near.data = near.data;
    run_depthwise(back, {.transposed = true, .weights = near.pass.weights}, stream);
  }
  with_window(p, [&]<class W>(W) {
    if constexpr (W::kWidth == 4) {
      // Shorter runs leave float32 the registers for its wider window.
      using Wider = Window<typename W::Element, 4, 4, 16 / sizeof(typename W::Element), W::kStarts>;
      if (activated) return launch_gradient<Wider, Fusion::kActivation>(p, sums, near, stream);
    }
    if constexpr (W::kTaps == 4) {
      if (fuses) return launch_gradient<W, Fusion::kNearGradient>(p, sums, near, stream);
    }
    launch_gradient<W, Fusion::kNone>(p, sums, near, stream);
  });
}

}  // namespace seqops::conv

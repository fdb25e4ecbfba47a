// The gradients of a depthwise convolution's weights and bias. A thread keeps the sums for one run
// of taps while it walks through its split of the batch. With few taps that run is all of them, and
// the same window of output gradients also gives the input side's gradient. A wider window of the
// input side then gives the activation's input again, which is cheaper than saving it.
#include "conv/kernels/depthwise.cuh"
#include "conv/kernels/tap_gradient.cuh"
#include "conv/kernels/toeplitz.cuh"

namespace seqops::conv {
namespace {

enum class Fusion { kNone, kInputGradient, kActivation };

template <class W, Fusion kFusion>
__global__ __launch_bounds__(kDepthwiseThreads, 2) void depthwise_weight_gradient(
    const __grid_constant__ Problem p, const WeightSums out, const Spacing spacing, int runs,
    int tap_runs, const InputGradient fused) {
  using Element = typename W::Element;
  constexpr bool kFused = kFusion != Fusion::kNone, kActivated = kFusion == Fusion::kActivation;
  constexpr int kHalo = kActivated ? W::kTaps - 1 : 0;
  __shared__ float partial[W::kTaps + 1][kDepthwiseThreads * W::kWidth];
  const int channels = p.input.channels, input_step = spacing.input_step, lanes = spacing.lanes;
  Digits digits{blockIdx.x};
  const int phase = digits.take(min(spacing.tap_step, p.taps));
  const int first_tap = phase + digits.take(tap_runs) * W::kTaps * spacing.tap_step;
  const int first_channel = digits.take(spacing.channel_tiles) * lanes * W::kWidth;
  const int split = digits.take(out.splits), instance = digits.rest;
  const int channel = first_channel + threadIdx.x % lanes * W::kWidth,
            walkers = kDepthwiseThreads / lanes;
  const int taps = ceil_div(max(p.taps - first_tap, 0), spacing.tap_step);

  typename W::Packed kernel[W::kTaps];
  float bias[W::kWidth] = {};
  if (kFused && channel < channels) {
    const Element* weights = static_cast<const Element*>(fused.pass.weights);
    load_run(kernel, weights + int64_t(instance) * p.taps * channels + channel, channels, p.taps, 0,
             1);
    if (kActivated && fused.pass.bias)
      load_into(bias, fused.pass.bias + int64_t(instance) * channels + channel);
  }
  float sums[W::kTaps + 1][W::kWidth] = {};
  // The splits interleave and start at the end, which the kernel before has left in L2.
  const int64_t last = int64_t(p.rows) * runs - 1 - split * walkers - threadIdx.x / lanes;
  const auto input_of = [&](int output) {
    return output * p.stride + first_tap * p.dilation - p.padding;
  };
  const int back_rows = out.splits * walkers / runs, back_runs = out.splits * walkers % runs;
#pragma unroll 1
  for (int example = last < 0 || channel >= channels ? -1 : last / runs, run = last % runs;
       example >= 0;
       run -= back_runs, example -= back_rows + (run < 0), run += run < 0 ? runs : 0) {
    const int64_t row = int64_t(instance) * p.rows + example;
    // Input position r meets output position r + kTaps - 1 - j of the window through tap j of the
    // run.
    const int output = run_start(run, spacing.output_step, W::kRun), input = input_of(output);
    const int first_output = output - (W::kTaps - 1) * spacing.output_step,
              input_length = p.input.length(row);
    const int64_t origin = row * p.input.steps * channels + channel;
    typename W::Packed window[W::kSize], inputs[W::kRun + 2 * kHalo];
    load_run(window,
             static_cast<const Element*>(p.output.data) + row * p.output.steps * channels + channel,
             channels, p.output.length(row), first_output, spacing.output_step);
    load_run(inputs, static_cast<const Element*>(p.input.data) + origin, channels, input_length,
             input - kHalo * input_step, input_step);
    int starts[W::kSize];
    if constexpr (W::kStarts) load_starts(starts, p, row, first_output, spacing.output_step);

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
          if constexpr (W::kStarts) meets &= input + (i + j - kHalo) * input_step >= starts[i];
#pragma unroll
          for (int c = 0; c < W::kWidth; ++c)
            if (meets) before[c] = fmaf(kernel[j][c], inputs[i + j][c], before[c]);
        }
        through<sizeof(Element) == 4>(fused.pass.activation, before, values[i]);
      }
    };
#pragma unroll
    for (int i = 0; i < W::kTaps - 1; ++i) unpack(i);
    Element* to = static_cast<Element*>(fused.data) + origin + int64_t(input) * channels;
#pragma unroll
    for (int r = 0; r < W::kRun; ++r, to += int64_t(input_step) * channels) {
      const int last = r + W::kTaps - 1, position = input + r * input_step;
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
      if (kFused && uint32_t(position) < p.input.steps) {
        (position < input_length ? W::Packed::of(gradient) : typename W::Packed{}).store(to);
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
      for (int64_t at = last; at >= 0 && !isnan(sum); at -= out.splits * walkers) {
        sum += tap_gradient<Element>(p, int64_t(instance) * p.rows + at / runs, channel + c,
                                     first_tap + j * spacing.tap_step,
                                     input_of(run_start(at % runs, spacing.output_step, W::kRun)),
                                     input_step, W::kRun);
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
    out.data[((int64_t(instance) * out.splits + split) * (p.taps + 1) + line) * channels +
             first_channel + c] = total;
  }
}

template <class W, Fusion kFusion>
void launch_gradient(const Problem& p, const WeightSums& sums, const InputGradient& input,
                     cudaStream_t stream) {
  require_aligned_channels(p, kFusion == Fusion::kNone ? Pass{} : input.pass, W::kWidth);
  require_aligned(sizeof(typename W::Packed), {input.data});
  const Spacing spacing(p, W::kWidth);
  const int phases = std::min(spacing.tap_step, p.taps), taps = ceil_div(p.taps, spacing.tap_step);
  // The later taps of a run reach past the last output position.
  int64_t positions = p.output.steps + int64_t(std::min(taps, W::kTaps) - 1) * spacing.output_step;
  if (kFusion != Fusion::kNone) positions = std::max<int64_t>(positions, p.input.steps + p.padding);
  const int tap_runs = ceil_div(taps, W::kTaps);
  const int64_t blocks =
      int64_t(p.instances) * sums.splits * spacing.channel_tiles * tap_runs * phases;
  launch(depthwise_weight_gradient<W, kFusion>, {grid_size(blocks), kDepthwiseThreads}, stream, p,
         sums, spacing, run_count(positions, spacing.output_step, W::kRun), tap_runs, input);
}

}  // namespace

void depthwise_gradients(const Problem& p, const WeightSums& sums, const InputGradient& input,
                         cudaStream_t stream) {
  const bool fuses = input.data && p.stride == 1 && p.taps <= 4;
  const bool activated = input.pass.activation != Activation::kNone;
  if (activated && !(fuses && p.input.channels % 4 == 0))
    throw std::runtime_error("this activation's gradient cannot be fused");
  if (toeplitz::serves(p) && toeplitz::reach_behind(p, true) >= 0)
    return toeplitz::gradients(p, sums, input.pass.weights, input.data, stream);
  if (input.data && !fuses) {
    Problem back = p;
    back.input.data = input.data;
    run_depthwise(back, {.transposed = true, .weights = input.pass.weights}, stream);
  }
  with_window(p, [&]<class W>(W) {
    if constexpr (W::kWidth == 4) {
      // Shorter runs leave float32 the registers for its wider window.
      using Wider = Window<typename W::Element, 4, 4, 16 / sizeof(typename W::Element), W::kStarts>;
      if (activated) return launch_gradient<Wider, Fusion::kActivation>(p, sums, input, stream);
    }
    if constexpr (W::kTaps == 4) {
      if (fuses) return launch_gradient<W, Fusion::kInputGradient>(p, sums, input, stream);
    }
    launch_gradient<W, Fusion::kNone>(p, sums, input, stream);
  });
}

}  // namespace seqops::conv

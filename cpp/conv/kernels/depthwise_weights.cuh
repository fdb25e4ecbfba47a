// The gradients of a depthwise convolution's weights and bias. A thread keeps the sums for one run
// of taps while it walks through its split of the batch. With few taps that run is all of them, and
// the same window of output gradients also gives the input side's gradient. A wider window of the
// input side then gives the activation's input again, which is cheaper than saving it.
#pragma once

#include "conv/kernels/tap_gradient.cuh"
#include "conv/kernels/window.cuh"

namespace seqops::conv {

// One thread's sums, for a few channels and one run of taps. The last sum is the bias's. kFused
// also writes the input's gradient.
template <class W, bool kFused, Activation kActivation>
class TapSums {
  using Element = typename W::Element;
  using Packed = typename W::Packed;
  static constexpr int kTaps = W::kTaps, kWidth = W::kWidth;
  static constexpr int kHalo = kActivation == Activation::kNone ? 0 : kTaps - 1;

 public:
  __device__ TapSums(const DepthwiseGradientArguments& arguments, int instance, int channel,
                     int first_tap)
      : p_(arguments.problem),
        spacing_(arguments.spacing),
        input_(arguments.input),
        channel_(channel),
        first_tap_(first_tap),
        taps(ceil_div(max(p_.taps - first_tap, 0), spacing_.tap_step)) {
    const int channels = p_.input.channels;
    if (!kFused || channel >= channels) return;
    const Element* weights = static_cast<const Element*>(input_.pass.weights);
    load_run(kernel_, weights + int64_t(instance) * p_.taps * channels + channel, channels, p_.taps,
             0, 1);
    if (kHalo && input_.pass.bias)
      load_into(bias_, input_.pass.bias + int64_t(instance) * channels + channel);
  }

  __device__ int first_input(int run) const {
    return run_start(run, spacing_.output_step, W::kRun) * p_.stride + first_tap_ * p_.dilation -
           p_.padding;
  }

  // Input r of the run meets output r + kTaps - 1 - j of the window through tap j.
  __device__ __forceinline__ void add(int64_t row, int run) {
    const int channels = p_.input.channels, step = spacing_.input_step, first = first_input(run);
    const int first_output =
        run_start(run, spacing_.output_step, W::kRun) - (kTaps - 1) * spacing_.output_step;
    const int length = p_.input.length(row);
    const int64_t origin = row * p_.input.steps * channels + channel_;
    Packed window[W::kSize], inputs[W::kRun + 2 * kHalo];
    load_run(
        window,
        static_cast<const Element*>(p_.output.data) + row * p_.output.steps * channels + channel_,
        channels, p_.output.length(row), first_output, spacing_.output_step);
    load_run(inputs, static_cast<const Element*>(p_.input.data) + origin, channels, length,
             first - kHalo * step, step);
    int starts[W::kSize];
    if constexpr (W::kStarts) load_starts(starts, p_, row, first_output, spacing_.output_step);

    float dy[W::kSize][kWidth];
    const auto unpack = [&](int i) {
      window[i].unpack(dy[i]);
      if constexpr (kHalo > 0)
        through_activation(dy[i], inputs + i, first + (i - kHalo) * step, starts[i]);
    };
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) unpack(i);
    Element* to = static_cast<Element*>(input_.data) + origin + int64_t(first) * channels;
#pragma unroll
    for (int r = 0; r < W::kRun; ++r, to += int64_t(step) * channels) {
      const int last = r + kTaps - 1, position = first + r * step;
      unpack(last);
      float dx[kWidth] = {};
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        if (W::kStarts && position < starts[last - j]) continue;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          sums[j][c] = fmaf(inputs[kHalo + r][c], dy[last - j][c], sums[j][c]);
          if (kFused && j < taps) dx[c] = fmaf(kernel_[j][c], dy[last - j][c], dx[c]);
        }
      }
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sums[kTaps][c] += dy[last][c];
      if (kFused && uint32_t(position) < p_.input.steps)
        (position < length ? Packed::of(dx) : Packed{}).store(to);
    }
  }

 private:
  // For the output whose taps read `inputs`, from position `first` on.
  __device__ void through_activation(float (&dy)[kWidth], const Packed* inputs, int first,
                                     const int& start) const {
    float before[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) before[c] = bias_[c];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      bool meets = j < taps;
      if constexpr (W::kStarts) meets &= first + j * int(spacing_.input_step) >= start;
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        if (meets) before[c] = fmaf(kernel_[j][c], inputs[j][c], before[c]);
    }
    through<sizeof(Element) == 4>(kActivation, before, dy);
  }

  const Problem& p_;
  const Spacing& spacing_;
  const InputGradient& input_;
  const int channel_, first_tap_;
  Packed kernel_[kTaps];
  float bias_[kWidth] = {};

 public:
  const int taps;  // from the run's first to the layer's last
  float sums[kTaps + 1][kWidth] = {};
};

template <class W, bool kFused, Activation kActivation>
__global__ __launch_bounds__(kDepthwiseThreads, 2) void depthwise_weight_gradient(
    const __grid_constant__ DepthwiseGradientArguments arguments) {
  const Problem& p = arguments.problem;
  const WeightSums& out = arguments.sums;
  const Spacing& spacing = arguments.spacing;
  __shared__ float partial[W::kTaps + 1][kDepthwiseThreads * W::kWidth];
  const int channels = p.input.channels, runs = arguments.runs, lanes = spacing.lanes;
  Digits digits{blockIdx.x};
  const int phase = digits.take(min(spacing.tap_step, p.taps));
  const int first_tap = phase + digits.take(arguments.tap_runs) * W::kTaps * spacing.tap_step;
  const int first_channel = digits.take(spacing.channel_tiles) * lanes * W::kWidth;
  const int split = digits.take(out.splits), instance = digits.rest;
  const int channel = first_channel + threadIdx.x % lanes * W::kWidth,
            walkers = kDepthwiseThreads / lanes;

  TapSums<W, kFused, kActivation> own(arguments, instance, channel, first_tap);
  // The splits interleave and start at the end, which the kernel before has left in L2.
  const int64_t last = int64_t(p.rows) * runs - 1 - split * walkers - threadIdx.x / lanes;
  const int back_rows = out.splits * walkers / runs, back_runs = out.splits * walkers % runs;
#pragma unroll 1
  for (int example = last < 0 || channel >= channels ? -1 : last / runs, run = last % runs;
       example >= 0;
       run -= back_runs, example -= back_rows + (run < 0), run += run < 0 ? runs : 0) {
    own.add(int64_t(instance) * p.rows + example, run);
  }

  bool has_nan = false;
#pragma unroll
  for (int j = 0; j <= W::kTaps; ++j) {
#pragma unroll
    for (int c = 0; c < W::kWidth; ++c) {
      partial[j][threadIdx.x * W::kWidth + c] = own.sums[j][c];
      has_nan |= isnan(own.sums[j][c]);
    }
  }
  // Through an activation, a NaN that any tap reads reaches the gradients of them all.
  if (has_nan && kActivation == Activation::kNone) {
#pragma unroll 1
    for (int i = 0; i < min(own.taps, W::kTaps) * W::kWidth; ++i) {
      const int j = i / W::kWidth, c = i % W::kWidth;
      float& sum = partial[j][threadIdx.x * W::kWidth + c];
      if (!isnan(sum)) continue;
      sum = 0.f;
      for (int64_t at = last; at >= 0 && !isnan(sum); at -= out.splits * walkers) {
        sum += tap_gradient<typename W::Element>(p, int64_t(instance) * p.rows + at / runs,
                                                 channel + c, first_tap + j * spacing.tap_step,
                                                 own.first_input(at % runs), spacing.input_step,
                                                 W::kRun);
      }
    }
  }
  __syncthreads();
  const int width = lanes * W::kWidth;
  for (int i = threadIdx.x; i < (W::kTaps + 1) * width; i += kDepthwiseThreads) {
    const int j = i / width, c = i % width,
              line = j == W::kTaps ? p.taps : first_tap + j * spacing.tap_step;
    if (first_channel + c >= channels || (j == W::kTaps ? first_tap > 0 : j >= own.taps)) continue;
    float total = 0.f;
#pragma unroll 4
    for (int walker = 0; walker < walkers; ++walker) total += partial[j][walker * width + c];
    out.data[((int64_t(instance) * out.splits + split) * (p.taps + 1) + line) * channels +
             first_channel + c] = total;
  }
}

}  // namespace seqops::conv

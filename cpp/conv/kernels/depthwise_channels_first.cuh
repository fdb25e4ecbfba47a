// Depthwise layers with a stride of 1, on data that is channels first.
//
// A warp keeps its channel's taps in registers. A lane reads the whole window that its run meets,
// and L1 serves what its neighbours read too.
#pragma once

#include "conv/kernels/run_walk.cuh"

namespace seqops::conv {

template <class Element, int kTaps, int kDilation>
struct Filter {
  float taps[kTaps], bias;

  __device__ Filter(const Problem& p, const Pass& pass, int instance, int channel) {
    const int64_t channels = p.input.channels;
    const Element* weights = static_cast<const Element*>(pass.weights) + channel;
#pragma unroll
    for (int k = 0; k < kTaps; ++k)
      taps[k] = float(weights[(int64_t(instance) * kTaps + k) * channels]);
    bias = pass.bias ? pass.bias[instance * channels + channel] : 0.f;
  }

  // Calls `meet(k, i, value)` for each tap k and each i below kCount, with the value at
  // `k * kDilation + i`. `read(window, offset)` gives the values from an offset on.
  template <int kCount, int kFirst = 0, class Read, class Meet>
  __device__ __forceinline__ static void slide(Read read, Meet meet) {
    constexpr int kOwn = std::min(taps_per_window(kDilation), kTaps - kFirst);
    float window[kCount + (kOwn - 1) * kDilation];
    read(window, kFirst * kDilation);
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) meet(kFirst + k, i, window[k * kDilation + i]);
    }
    if constexpr (kFirst + kOwn < kTaps) slide<kCount, kFirst + kOwn>(read, meet);
  }

  // Outputs before their activation. The first of them reads `input` from `first` on.
  template <int kCount>
  __device__ __forceinline__ void apply(float (&sums)[kCount], const Sequence<Element>& input,
                                        int first) const {
#pragma unroll
    for (float& sum : sums) sum = bias;
    slide<kCount>([&](auto& window, int offset) { input.read(window, first + offset); },
                  [&](int k, int i, float x) { sums[i] = fmaf(taps[k], x, sums[i]); });
  }
};

template <class Element, int kTaps, int kDilation, int kRun, Activation kActivation>
__global__ __launch_bounds__(32 * kChannelWarps, 2) void channels_first_convolution(
    const __grid_constant__ ChannelsFirstArguments arguments) {
  const Problem& p = arguments.problem;
  const Pass pass = specialised<kActivation>(arguments.pass);
  const RunWalk<Element, kRun> walk(p, arguments.runs);
  if (walk.instance >= p.instances) return;
  const Filter<Element, kTaps, kDilation> filter(p, pass, walk.instance, walk.channel);
  walk.template each<false>([&](const auto& run, bool is_real) {
    if (!is_real) return;
    const int first = run.start - run.output.skew(0);
    float sums[kRun];
    filter.apply(sums, run.input, first - p.padding);
#pragma unroll
    for (int i = 0; i < kRun; i += kWide<Element>)
      run.output.write(pass, p.output, p.output.data, sums + i, first + i);
  });
}

// All gradients, from one reading of each side. A run is one vector of input positions. It meets
// the outputs' gradients from the last tap to the first.
template <class Element, int kTaps, int kDilation, Activation kActivation>
class ChannelGradients {
  static constexpr int kRun = kWide<Element>, kReach = (kTaps - 1) * kDilation;
  using Taps = Filter<Element, kTaps, kDilation>;
  using Run = typename RunWalk<Element, kRun>::Run;

 public:
  __device__ ChannelGradients(const GradientArguments& arguments,
                              const RunWalk<Element, kRun>& walk)
      : p_(arguments.problem),
        arguments_(arguments),
        walk_(walk),
        filter_(p_, arguments.input.pass, walk.instance, walk.channel) {}

  __device__ __forceinline__ void run() const {
    float sums[kTaps + 1] = {};  // the bias's is last
    walk_.template each<true>([&](const Run& run, bool is_real) {
      if (is_real) take(run, sums);
    });
    uint64_t spoiled = 0;
#pragma unroll
    for (int k = 0; k <= kTaps; ++k) {
      const float total = ptx::sum_over_warp(sums[k]);
      if (threadIdx.x % 32 == 0) walk_.sum_for(arguments_.sums, k) = total;
      spoiled |= uint64_t(isnan(total)) << k;
    }
#pragma unroll 1
    for (int k = 0; k < kTaps && spoiled; ++k) {
      if (!(spoiled >> k & 1)) continue;
      const float total = ptx::sum_over_warp(redo(k));
      if (threadIdx.x % 32 == 0) walk_.sum_for(arguments_.sums, k) = total;
    }
  }

 private:
  // The gradients of the outputs from `first` on, before their activation.
  template <int kCount>
  __device__ __forceinline__ void read_gradients(float (&values)[kCount], const Run& run,
                                                 int first) const {
    run.output.read(values, first);
    if constexpr (kActivation != Activation::kNone) {
      float before[kCount];
      filter_.apply(before, run.input, first - p_.padding);
#pragma unroll
      for (int i = 0; i < kCount; ++i) before[i] = run.output.has(first + i) ? before[i] : 0.f;
      through<sizeof(Element) == 4>(kActivation, before, values);
    }
  }

  __device__ __forceinline__ void take(const Run& run, float (&sums)[kTaps + 1]) const {
    const int first = run.start - run.input.skew(0), earliest = first + p_.padding - kReach;
    WidePack<Element> x[1];
    run.input.read_vectors(x, first);
    float dx[kRun] = {};
    Taps::template slide<kRun>(
        [&](auto& window, int offset) { read_gradients(window, run, earliest + offset); },
        [&](int from_last, int i, float dy) {
          const int k = kTaps - 1 - from_last;
          dx[i] = fmaf(filter_.taps[k], dy, dx[i]);
          sums[k] = fmaf(x[0][i], dy, sums[k]);
          if (from_last == 0) sums[kTaps] += dy;
        });
    run.input.write({}, p_.input, arguments_.input.data, dx, first);
  }

  // At a row's ends, `take` also multiplies pairs that the tap does not join, with a zero for one
  // factor. If the other is not finite, the sum is NaN, and the lane's share is computed again.
  __device__ float redo(int k) const {
    float sum = 0.f;
    walk_.template each<true>([&](const Run& run, bool) {
      const int first = run.start - run.input.skew(0);
#pragma unroll 1
      for (int t = first; t < first + kRun && !isnan(sum); ++t) {
        const int output = t + p_.padding - k * kDilation;
        if (!run.input.has(t) || !run.output.has(output)) continue;
        float dy[1];
        read_gradients(dy, run, output);
        sum = fmaf(run.input[t], dy[0], sum);
      }
    });
    return sum;
  }

  const Problem& p_;
  const GradientArguments& arguments_;
  const RunWalk<Element, kRun>& walk_;
  const Taps filter_;
};

template <class Element, int kTaps, int kDilation, Activation kActivation>
__global__ __launch_bounds__(32 * kChannelWarps, 2) void channels_first_gradients(
    const __grid_constant__ ChannelsFirstGradientArguments arguments) {
  const Problem& p = arguments.problem;
  const RunWalk<Element, kWide<Element>> walk(p, arguments.runs);
  if (walk.instance < p.instances)
    ChannelGradients<Element, kTaps, kDilation, kActivation>(arguments, walk).run();
}

}  // namespace seqops::conv

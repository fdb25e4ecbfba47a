// All gradients of a depthwise convolution on tensor cores, from one reading of each side. A stage
// is a tile of input positions and the window of output gradients that they meet. Half the block
// slides the weights along that window, and the other half sums its products with the tile.
#pragma once

#include "conv/kernels/tap_gradient.cuh"
#include "conv/kernels/toeplitz_redo.cuh"
#include "conv/kernels/toeplitz_slider.cuh"

namespace seqops::conv::toeplitz {

constexpr int kStages = kGradientStages;
constexpr int kSummerRegisters = 136, kSliderRegisters = 120;

// Each MMA sums, over the strips, eight input positions times eight output ones. A tap's gradient
// is then the sum along one diagonal.
template <class Math>
class WeightSummer {
  using Element = typename Math::Element;
  static constexpr int kWarps = kThreads / 32, kLineFloats = 8 * kSteps + 1;

 public:
  // The bias takes kTile lines of the window from `own_line` on, which no other tile takes.
  __device__ void add(uint32_t window, uint32_t tile, int own_line) {
    // A warp adds up one strip, and a lane one pair of channels.
#pragma unroll 4
    for (int line = 0; line < kStrip; ++line) {
      const auto pair = ptx::load_shared<Pack<Element, 2>>(
          window + place(own_line + warp() * kStrip + line, quad()) + 4 * quad_lane());
      bias_[0] += pair[0], bias_[1] += pair[1];
    }
#pragma unroll
    for (int run = 0; run < kStrip; run += 8) {
      const auto load = [&](uint32_t side, int half, int step) {
        return ptx::load_shared<WidePack<Element>>(
            side + place((2 * quad_lane() + half) * kStrip + run + 8 * step + quad(), warp()));
      };
      const WidePack<Element> input[] = {load(tile, 0, 0), load(tile, 1, 0)};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const WidePack<Element> output[] = {load(window, 0, step), load(window, 1, step)};
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          Math::mma(acc_[pair][step], ptx::split_halves(input[0].words[pair], input[1].words[pair]),
                    output[0].words[pair], output[1].words[pair]);
        }
      }
    }
  }

  // `to` is the split's sums at the block's first channel, and `channels` counts from there.
  __device__ void store(const Problem& p, float* to, int channels, float* scratch) const {
    const int thread = threadIdx.x % kThreads;
    float* biases = scratch + kWarps * 16 * kLineFloats;
    store_as(biases + 2 * thread, bias_);
    ptx::bar_sync(2, kThreads);
    if (thread < min(kChannels, channels)) {
      float total = 0.f;
      for (int strip = 0; strip < kWarps; ++strip) total += biases[strip * kChannels + thread];
      to[int64_t(p.taps) * p.input.channels + thread] = total;
    }

    // A pair at a time, each warp lays its sums out as [channel][input position][output position].
    float* lines = scratch + warp() * 16 * kLineFloats;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float* line = lines + (8 * c + quad()) * kLineFloats;
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i)
          line[i / 2 * 8 + 2 * quad_lane() + i % 2] = acc_[pair][i / 2][2 * c + i % 2];
      }
      __syncwarp();
      const int c = thread % 2, channel = 8 * warp() + 2 * pair + c;
      for (int diagonal = thread % 32 / 2; diagonal < p.taps && channel < channels;
           diagonal += 16) {
        float total = 0.f;
#pragma unroll
        for (int i = 0; i < 8; ++i) total += lines[(8 * c + i) * kLineFloats + i + diagonal];
        to[int64_t(p.taps - 1 - diagonal) * p.input.channels + channel] = total;
      }
      __syncwarp();
    }
  }

  // Whether all that the warp has read is finite. The slider reads nothing else.
  __device__ bool is_finite() const {
    float all = 0.f;
#pragma unroll
    for (int i = 0; i < 4 * kSteps * kPairs; ++i)
      all += acc_[i / 4 / kSteps][i / 4 % kSteps][i % 4];
    return __all_sync(ptx::kAllLanes, isfinite(all));
  }

 private:
  __device__ static int warp() { return threadIdx.x % kThreads / 32; }
  __device__ static int quad() { return threadIdx.x % 32 / 4; }
  __device__ static int quad_lane() { return threadIdx.x % 4; }

  float acc_[kPairs][kSteps][4] = {}, bias_[2] = {};
};

// The line of a window at which its share of the bias starts.
__device__ int own_line_of(const Problem& p) {
  return min(reach_behind(p, true) / p.dilation, kWindow - kTile);
}

// Goes on until the bias has had every output position.
__device__ Walk walk_of(const Problem& p, const Share& share, int splits) {
  const int output_end = p.output.steps + reach_behind(p, true) - own_line_of(p) * p.dilation;
  return Walk(p, max(p.input.steps, output_end), share, splits);
}

__device__ float* sums_of(const Problem& p, const Share& share, const WeightSums& out) {
  return out.data +
         (int64_t(share.instance) * out.splits + share.split) * (p.taps + 1) * p.input.channels;
}

// Both gradients of a warp's eight channels. Not inlined, or it would cost the main loop registers.
template <class Element>
__device__ __noinline__ void redo(const Problem& p, WeightSums out, const void* weights,
                                  void* input_gradient) {
  const Share share(p, out.splits, ptx::kept(blockIdx.x));
  if (input_gradient) {
    redo_pass<Element>(p, {.transposed = true, .weights = weights},
                       {input_gradient, p.input.steps, p.input.channels, p.input.lengths},
                       share.instance, share.warp_channel(), walk_of(p, share, out.splits));
  }
  const int channel = share.warp_channel() + threadIdx.x % 8;
#pragma unroll 1
  for (int tap = threadIdx.x % 32 / 8; tap < p.taps; tap += 4) {
    float& stored = sums_of(p, share, out)[int64_t(tap) * p.input.channels + channel];
    if (!isnan(stored)) continue;
    float sum = 0.f;
    for (Walk walk = walk_of(p, share, out.splits); walk.left > 0 && !isnan(sum); walk.next())
      sum += tap_gradient<Element>(p, walk.row, channel, tap, walk.first(), p.dilation, kTile);
    stored = sum;
  }
}

template <class Math, int kAllChannels, int kDilation>
__global__ __launch_bounds__(2 * kThreads, 1) void toeplitz_gradients(
    const __grid_constant__ GradientArguments arguments) {
  const Problem p = with_sizes<kAllChannels, kDilation>(arguments.problem);
  const WeightSums& out = arguments.sums;
  const void* weights = arguments.input.pass.weights;
  void* input_gradient = arguments.input.data;
  using Element = typename Math::Element;
  extern __shared__ __align__(128) char shared[];
  const uint32_t stages = ptx::shared_address(shared);
  const int channels = p.input.channels;
  const Share share(p, out.splits);
  const int first_channel = share.first_channel;
  const int behind = reach_behind(p, true), own_line = own_line_of(p);
  Walk walk = walk_of(p, share, out.splits);

  const auto meet = [] { ptx::barrier_sync(3, 2 * kThreads); };

  if (ptx::uniform(threadIdx.x) < kThreads) {
    ptx::setmaxnreg_dec<kSliderRegisters>();
    const Pass pass{.transposed = true, .weights = weights};
    const Slider<Math> slider(p, pass, share.instance, input_gradient ? first_channel : channels);
    const Side written{input_gradient, p.input.steps, channels, p.input.lengths};
#pragma unroll 1
    for (int stage = 0; walk.left > 0; walk.next(), stage = (stage + 1) % kStages) {
      meet();
      if (input_gradient)
        slider.run(stages + stage * kStageBytes, stages + kStages * kStageBytes, written, walk);
    }
    return meet();
  }

  // This half has less to do, so it also fills the stages, and its walk runs ahead.
  const auto fill_next = [&](int stage) {
    const uint32_t window = stages + stage * kStageBytes;
    if (walk.left > 0) {
      fill<kWindow, Element>(window, p.output, walk.row, first_channel, walk.first() - behind,
                             p.dilation);
      fill<kTile, Element>(window + kWindowBytes, p.input, walk.row, first_channel, walk.first(),
                           p.dilation);
    }
    ptx::cp_async_commit_group();
    walk.next();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) fill_next(stage);
  ptx::setmaxnreg_inc<kSummerRegisters>();
  WeightSummer<Math> summer;
#pragma unroll 1
  for (int stage = 0; walk.left + kStages - 1 > 0; stage = (stage + 1) % kStages) {
    ptx::cp_async_wait_group<kStages - 2>();
    meet();
    fill_next((stage + kStages - 1) % kStages);
    const uint32_t window = stages + stage * kStageBytes;
    summer.add(window, window + kWindowBytes, own_line);
  }
  meet();
  const bool finite = summer.is_finite();
  summer.store(p, sums_of(p, share, out) + first_channel, channels - first_channel,
               reinterpret_cast<float*>(shared));
  if (!finite)
    redo<Element>(afresh(arguments.problem), {ptx::kept(out.splits), out.data}, weights,
                  input_gradient);
}

}  // namespace seqops::conv::toeplitz

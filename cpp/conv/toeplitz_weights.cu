// A depthwise weight gradient on tensor cores. Each product sums, over the strips, eight far
// positions times eight near ones. A tap's gradient is then the sum along one diagonal.
#include "conv/toeplitz.cuh"

namespace seqops::conv::toeplitz {
namespace {

// The sums need more registers than two blocks could have, so one block runs further ahead.
constexpr int kStages = 4;
constexpr int kWindowBytes = kWindow * 128, kStageBytes = kWindowBytes + kTile * 128;
constexpr int kWarps = kThreads / 32, kLineFloats = 8 * kSteps + 1;

template <class Math>
__global__ __launch_bounds__(kThreads,
                             1) void toeplitz_weight_gradient(const __grid_constant__ Problem p,
                                                              const WeightSums out) {
  using Element = typename Math::Element;
  extern __shared__ __align__(128) char shared[];
  const int channels = p.near.channels, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4,
            member = threadIdx.x % 4;
  Digits digits{blockIdx.x};
  const int first_channel = digits.take(ceil_div(channels, kChannels)) * kChannels;
  const int slice = digits.take(out.slices), group = digits.rest;
  Walk ahead(p, p.far.steps, group, slice, out.slices);
  const auto fill_next = [&](int stage) {
    const uint32_t near = ptx::shared_address(shared) + stage * kStageBytes;
    if (ahead.left > 0) {
      fill<kWindow, Element>(near, p.near, ahead.row, first_channel, ahead.first() - p.padding,
                             p.dilation);
      fill<kTile, Element>(near + kWindowBytes, p.far, ahead.row, first_channel, ahead.first(),
                           p.dilation);
    }
    ptx::commit_copies();
    ahead.next();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) fill_next(stage);

  float sum[kPairs][kSteps][4] = {}, bias[2] = {};
#pragma unroll 1
  for (int stage = 0; ahead.left + kStages - 1 > 0; stage = (stage + 1) % kStages) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();
    fill_next((stage + kStages - 1) % kStages);
    const uint32_t near = ptx::shared_address(shared) + stage * kStageBytes,
                   far = near + kWindowBytes;
    // For the bias, a warp adds up one strip, and a lane one pair of channels.
#pragma unroll 4
    for (int line = 0; line < kStrip; ++line) {
      const auto pair =
          ptx::load_shared<Pack<Element, 2>>(far + place(warp * kStrip + line, quad) + 4 * member);
      bias[0] += pair[0], bias[1] += pair[1];
    }
#pragma unroll
    for (int run = 0; run < kStrip; run += 8) {
      const auto load = [&](uint32_t side, int half, int step) {
        return ptx::load_shared<WidePack<Element>>(
            side + place((2 * member + half) * kStrip + run + 8 * step + quad, warp));
      };
      const WidePack<Element> gradients[] = {load(far, 0, 0), load(far, 1, 0)};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const WidePack<Element> inputs[] = {load(near, 0, step), load(near, 1, step)};
#pragma unroll
        for (int pair = 0; pair < kPairs; ++pair) {
          Math::mma(sum[pair][step],
                    ptx::split_halves(gradients[0].words[pair], gradients[1].words[pair]),
                    inputs[0].words[pair], inputs[1].words[pair]);
        }
      }
    }
  }
  __syncthreads();

  float* to = out.data + (int64_t(group) * out.slices + slice) * (p.taps + 1) * channels;
  float* biases = reinterpret_cast<float*>(shared) + kWarps * 16 * kLineFloats;
  store_as(biases + 2 * threadIdx.x, bias);
  __syncthreads();
  if (threadIdx.x < kChannels && first_channel + threadIdx.x < channels) {
    float total = 0.f;
    for (int strip = 0; strip < kWarps; ++strip) total += biases[strip * kChannels + threadIdx.x];
    to[int64_t(p.taps) * channels + first_channel + threadIdx.x] = total;
  }

  // A pair at a time, each warp lays its sums out as [channel][far position][near position].
  float* lines = reinterpret_cast<float*>(shared) + warp * 16 * kLineFloats;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      float* line = lines + (8 * c + quad) * kLineFloats;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        line[i / 2 * 8 + 2 * member + i % 2] = sum[pair][i / 2][2 * c + i % 2];
    }
    __syncwarp();
    const int c = threadIdx.x % 2, channel = first_channel + 8 * warp + 2 * pair + c;
    for (int tap = threadIdx.x % 32 / 2; tap < p.taps && channel < channels; tap += 16) {
      float total = 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i) total += lines[(8 * c + i) * kLineFloats + i + tap];
      to[int64_t(tap) * channels + channel] = total;
    }
    __syncwarp();
  }
}

}  // namespace

void weight_sums(const Problem& p, const WeightSums& sums, cudaStream_t stream) {
  const int64_t blocks = int64_t(p.groups) * sums.slices * ceil_div(p.near.channels, kChannels);
  launch(p.format == Format::kFloat16 ? toeplitz_weight_gradient<Float16Math>
                                      : toeplitz_weight_gradient<Bfloat16Math>,
         {grid_size(blocks), kThreads, kStages * kStageBytes}, stream, p, sums);
}

}  // namespace seqops::conv::toeplitz

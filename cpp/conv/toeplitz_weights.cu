// A depthwise weight gradient on tensor cores. Each product sums, over the strips, eight far
// positions times eight near ones. A tap's gradient is then the sum along one diagonal.
#include "conv/toeplitz.cuh"

namespace seqops::conv::toeplitz {
namespace {

constexpr int kWindowBytes = kWindow * 128, kSharedBytes = kWindowBytes + kTile * 128;
constexpr int kSpan = 8 * kSteps, kLineFloats = kSpan + 1;  // the last is for the bias

template <class Math>
__global__ __launch_bounds__(kThreads,
                             2) void toeplitz_weight_gradient(const __grid_constant__ Problem p,
                                                              const WeightSums out) {
  using Element = typename Math::Element;
  extern __shared__ __align__(128) char shared[];
  const uint32_t near = ptx::shared_address(shared), far = near + kWindowBytes;
  const int channels = p.near.channels, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4,
            member = threadIdx.x % 4;
  Digits digits{blockIdx.x};
  const int first_channel = digits.take(ceil_div(channels, kChannels)) * kChannels;
  const int slice = digits.take(out.slices), group = digits.rest,
            tiles = tile_count(p.far.steps, p.dilation);
  const int64_t all = int64_t(p.rows) * tiles, begin = all * slice / out.slices;
  int64_t row = int64_t(group) * p.rows + begin / tiles;

  float sum[kPairs][kSteps][4] = {}, bias[2 * kPairs] = {};
#pragma unroll 1
  for (int tile = begin % tiles, left = all * (slice + 1) / out.slices - begin; left > 0; --left) {
    fill<kWindow, Element>(near, p.near, row, first_channel,
                           tile_start(tile, p.dilation) - p.padding, p.dilation);
    fill<kTile, Element>(far, p.far, row, first_channel, tile_start(tile, p.dilation), p.dilation);
    ptx::commit_copies();
    if (++tile == tiles) tile = 0, ++row;
    ptx::await_copies<0>();
    if (left > 1) {
      prefetch<kWindow, Element>(p.near, row, first_channel,
                                 tile_start(tile, p.dilation) - p.padding, p.dilation);
      prefetch<kTile, Element>(p.far, row, first_channel, tile_start(tile, p.dilation), p.dilation);
    }
    __syncthreads();
#pragma unroll 1
    for (int run = 0; run < kStrip; run += 8) {
      const auto load = [&](uint32_t side, int half, int step) {
        return ptx::load_shared<WidePack<Element>>(
            side + place((2 * member + half) * kStrip + run + 8 * step + quad, warp));
      };
      const WidePack<Element> gradients[] = {load(far, 0, 0), load(far, 1, 0)};
#pragma unroll
      for (int c = 0; c < 2 * kPairs; ++c) bias[c] += gradients[0][c] + gradients[1][c];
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
    __syncthreads();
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
      float total = bias[2 * pair + c];
      for (int mask = 1; mask < 4; mask *= 2) total += __shfl_xor_sync(ptx::kAllLanes, total, mask);
      if (member == 0) line[kSpan] = total;
    }
    __syncwarp();
    const int c = threadIdx.x % 2, channel = first_channel + 8 * warp + 2 * pair + c;
    for (int tap = threadIdx.x % 32 / 2; tap <= p.taps && channel < channels; tap += 16) {
      float total = 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        total += lines[(8 * c + i) * kLineFloats + (tap < p.taps ? i + tap : kSpan)];
      out.data[((int64_t(group) * out.slices + slice) * (p.taps + 1) + tap) * channels + channel] =
          total;
    }
    __syncwarp();
  }
}

}  // namespace

void weight_sums(const Problem& p, const WeightSums& sums, cudaStream_t stream) {
  const int64_t blocks = int64_t(p.groups) * sums.slices * ceil_div(p.near.channels, kChannels);
  launch(p.format == Format::kFloat16 ? toeplitz_weight_gradient<Float16Math>
                                      : toeplitz_weight_gradient<Bfloat16Math>,
         {grid_size(blocks), kThreads, kSharedBytes}, stream, p, sums);
}

}  // namespace seqops::conv::toeplitz

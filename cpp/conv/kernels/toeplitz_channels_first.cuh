// Depthwise layers on tensor cores, for 16-bit data that is channels first.
//
// A row of an MMA is a strip of 32 positions, and the taps make a banded matrix from the chunks of
// 32 that a strip reads to the positions that it writes. A quad of lanes has two strips, which are
// one run. Any order of an MMA's K and N will do, so each lane takes one whole vector of a chunk,
// straight from global memory. The rows of both sides must start alike within a vector.
#pragma once

#include "conv/kernels/run_walk.cuh"

namespace seqops::conv {

template <class Math, int kChunks>
class Strips {
  using Element = typename Math::Element;

 public:
  using Walk = RunWalk<Element, 2 * kStripSize, 4>;
  using Vector = WidePack<Element>;

  // The lane's first output in a run.
  __device__ static int first_of(const typename Walk::Run& run) {
    return run.start - run.output.skew(0) + threadIdx.x % 4 * 8;
  }

  // The second strip's chunks are the first's, one further on.
  __device__ __forceinline__ static void read_window(Vector (&chunks)[kChunks + 1],
                                                     const Problem& p,
                                                     const typename Walk::Run& run) {
    run.input.template read_vectors<kStripSize>(chunks, first_of(run) - round_up(p.padding, 8));
  }

  // How many positions lie between a window's start and what its first output reads first.
  __device__ static int lead(const Problem& p) { return -p.padding & 7; }
};

// With `pass.transposed` the taps are flipped. The launcher has then swapped the sides.
template <class Math, int kChunks, int kDilation, Activation kActivation>
__global__ __launch_bounds__(32 * kChannelWarps, 3) void channels_first_toeplitz(
    const __grid_constant__ ChannelsFirstArguments arguments) {
  using Element = typename Math::Element;
  using S = Strips<Math, kChunks>;
  const Problem& p = arguments.problem;
  const Pass pass = specialised<kActivation>(arguments.pass);
  const typename S::Walk walk(p, arguments.runs);
  if (walk.instance >= p.instances) return;
  const int lane = threadIdx.x % 32, quad = lane / 4;
  const int64_t channels = p.input.channels;
  const int64_t own_line =
      int64_t(walk.instance) * p.taps + (pass.transposed ? p.taps - 1 - lane : lane);
  const float own_tap =
      lane < p.taps
          ? float(static_cast<const Element*>(pass.weights)[own_line * channels + walk.channel])
          : 0.f;
  const float bias = pass.bias ? pass.bias[walk.instance * channels + walk.channel] : 0.f;

  // Word w of a lane's vector meets word v of the outputs through band[chunk][3 + w - v].
  uint32_t band[kChunks][7];
#pragma unroll
  for (int i = 0; i < 7 * kChunks; ++i) {
    const auto tap = [&](int half) {
      const uint32_t apart = i / 7 * kStripSize + 2 * (i % 7 - 3) + half +
                             8 * (lane % 4 - quad / 2) - quad % 2 - S::lead(p);
      const float found = __shfl_sync(ptx::kAllLanes, own_tap, apart / kDilation % 32);
      return apart < 32 * kDilation && apart % kDilation == 0 ? found : 0.f;
    };
    band[i / 7][i % 7] = Element::pair(tap(0), tap(1));
  }

  walk.template each<false>([&](const auto& run, bool is_real) {
    typename S::Vector x[kChunks + 1];
    S::read_window(x, p, run);
    float acc[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) acc[i / 4][i % 4] = bias;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int c = i / 2, w = i % 2 * 2;
      const uint4 a{x[c].words[w], x[c + 1].words[w], x[c].words[w + 1], x[c + 1].words[w + 1]};
#pragma unroll
      for (int v = 0; v < 4; ++v) Math::mma(acc[v], a, band[c][3 + w - v], band[c][4 + w - v]);
    }
    float sums[2][8];
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 8][i % 8] = acc[i % 8 / 2][i / 8 * 2 + i % 2];
    // An input that is not finite also meets the zeros around the band, and spoils its whole strip.
    if (__any_sync(ptx::kAllLanes, !isfinite(sums[0][0] + sums[1][0]))) {
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 8][i % 8] = bias;
#pragma unroll 1
      for (int k = 0, at = S::first_of(run) - p.padding; k < p.taps; ++k, at += kDilation) {
        const float tap = __shfl_sync(ptx::kAllLanes, own_tap, k);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int read = at + i / 8 * kStripSize + i % 8;
          if (run.input.has(read)) sums[i / 8][i % 8] += tap * run.input[read];
        }
      }
    }
#pragma unroll
    for (int strip = 0; strip < 2 && is_real; ++strip)
      run.output.write(pass, p.output, p.output.data, sums[strip],
                       S::first_of(run) + strip * kStripSize);
  });
}

// Here K runs over a warp's strips. An MMA sums the products of some outputs' gradients with some
// inputs, and a tap's gradient is the sum of those whose positions lie its distance apart.
template <class Math, int kChunks>
class StripProducts {
  using S = Strips<Math, kChunks>;
  // In one lane's accumulators for a chunk, distances differ by -kBelow to kDistances - kBelow - 1.
  static constexpr int kBelow = 6, kDistances = 14;

 public:
  __device__ __forceinline__ void add(const Problem& p, const typename S::Walk::Run& run) {
    typename S::Vector x[kChunks + 1], dy[2];
    S::read_window(x, p, run);
    run.output.template read_vectors<kStripSize>(dy, S::first_of(run));
#pragma unroll
    for (int i = 0; i < 16; ++i) bias += dy[i / 8][i % 8];
#pragma unroll
    for (int i = 0; i < 4 * (kChunks + 3); ++i) {
      uint32_t& word = (i < 8 ? dy[i / 4] : x[i / 4 - 2]).words[i % 4];
      word = ptx::movmatrix_trans(word);
    }
#pragma unroll
    for (int v = 0; v < 4; v += 2) {
      const uint4 a{dy[0].words[v], dy[0].words[v + 1], dy[1].words[v], dy[1].words[v + 1]};
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        const int c = i / 4, w = i % 4;
        Math::mma(acc_[c][2 + w - v], a, x[c].words[w], x[c + 1].words[w]);
      }
    }
  }

  // The sum over the warp for inputs that lie `distance` further into the window than the output.
  __device__ __forceinline__ float total(int distance) const {
    __shared__ float all_warps[kChannelWarps][32][kDistances + 1];
    auto& by_lane = all_warps[threadIdx.x / 32];
    float sum = 0.f;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      float own[kDistances] = {};
#pragma unroll
      for (int i = 0; i < 24; ++i)
        own[kBelow + 2 * (i / 4 - 2) - i % 4 / 2 * 2 + i % 2] += acc_[c][i / 4][i % 4];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kDistances; ++i) by_lane[threadIdx.x % 32][i] = own[i];
      __syncwarp();
#pragma unroll
      for (int lane = 0; lane < 32; ++lane) {
        const uint32_t i =
            kBelow + distance - c * kStripSize - 8 * (lane % 4 - lane / 8) + lane / 4 % 2;
        if (i < kDistances) sum += by_lane[lane][i];
      }
    }
    return sum;
  }

  float bias = 0.f;

 private:
  // By the chunk, and by how many words the input lies beyond the output, plus 2.
  float acc_[kChunks][6][4] = {};
};

template <class Math, int kChunks>
__global__ __launch_bounds__(32 * kChannelWarps, 2) void channels_first_toeplitz_weights(
    const __grid_constant__ ChannelsFirstGradientArguments arguments) {
  using S = Strips<Math, kChunks>;
  const Problem& p = arguments.problem;
  const typename S::Walk walk(p, arguments.runs);
  if (walk.instance >= p.instances) return;
  StripProducts<Math, kChunks> products;
  walk.template each<true>([&](const auto& run, bool) { products.add(p, run); });
  const int lane = threadIdx.x % 32;
  float own = products.total(lane * p.dilation + S::lead(p));
  const float bias = ptx::sum_over_warp(products.bias);

  // At a row's ends, the zeros beyond one side meet the other. If that is not finite, the sum is
  // NaN, and is computed again from only the pairs that the tap joins.
#pragma unroll 1
  for (uint32_t spoiled = __ballot_sync(ptx::kAllLanes, lane < p.taps && isnan(own)); spoiled;
       spoiled &= spoiled - 1) {
    const int k = __ffs(spoiled) - 1;
    float sum = 0.f;
    walk.template each<true>([&](const auto& run, bool) {
#pragma unroll 1
      for (int i = 0; i < 16 && !isnan(sum); ++i) {
        const int t = S::first_of(run) + i / 8 * kStripSize + i % 8,
                  read = t + k * p.dilation - p.padding;
        if (run.output.has(t) && run.input.has(read))
          sum = fmaf(run.input[read], run.output[t], sum);
      }
    });
    sum = ptx::sum_over_warp(sum);
    if (lane == k) own = sum;
  }
  if (lane < p.taps) walk.sum_for(arguments.sums, lane) = own;
  if (lane == 0) walk.sum_for(arguments.sums, p.taps) = bias;
}

}  // namespace seqops::conv

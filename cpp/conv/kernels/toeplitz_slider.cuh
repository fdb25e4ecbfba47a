// One tile of a depthwise pass on tensor cores. The weights are banded matrices, from eight
// positions read to eight written, and each column of an MMA slides along its own strip.
#pragma once

#include "conv/kernels/toeplitz_tiles.cuh"

namespace seqops::conv::toeplitz {

// For the first kThreads threads of a block.
template <class Math>
class Slider {
  using Element = typename Math::Element;

 public:
  __device__ Slider(const Problem& p, const Pass& pass, int instance, int first_channel)
      : p_(p), pass_(pass), first_channel_(first_channel) {
    const int channels = p.input.channels, channel = first_channel + 8 * warp();
    if (channel >= channels) return;
    // Row `quad` of an MMA, in each channel, meets position 4i + quad_lane of the window.
    const Element* weights =
        static_cast<const Element*>(pass.weights) + int64_t(instance) * p.taps * channels + channel;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const uint32_t tap = 4 * i + quad_lane() - quad();
      if (tap < p.taps)
        taps_[i] = taps_[i].load(weights + (pass.transposed ? p.taps - 1 - tap : tap) * channels);
    }
    if (pass.bias) load_into(bias_, pass.bias + int64_t(instance) * channels + channel);
  }

  // Reads `window` and writes the tile that `walk` is at, by way of `staged`. If the warp has read
  // an input that is not finite, some of its lanes return false.
  __device__ bool run(uint32_t window, uint32_t staged, const Side& write, const Walk& walk) const {
    const bool finite = multiply(window, staged);
    ptx::bar_sync(1, kThreads);
    store(staged, write, walk);
    return finite;
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int quad() { return threadIdx.x % 32 / 4; }
  __device__ static int quad_lane() { return threadIdx.x % 4; }

  __device__ bool multiply(uint32_t window, uint32_t staged) const {
    float acc[2][kPairs][4];
#pragma unroll
    for (int i = 0; i < 8 * kPairs; ++i) acc[i / 16][i / 4 % kPairs][i % 4] = bias_[i / 2 % 8];
    const auto inputs = [&](int i) {
      return ptx::load_shared<WidePack<Element>>(
          window + place(quad() * kStrip + 4 * i + quad_lane(), warp()));
    };
    WidePack<Element> b[4] = {{}, {}, inputs(0), inputs(1)};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      b[0] = b[2], b[1] = b[3], b[2] = inputs(2 * step + 2), b[3] = inputs(2 * step + 3);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint4 a =
            ptx::split_halves(taps_[2 * step].words[pair], taps_[2 * step + 1].words[pair]);
        Math::mma(acc[0][pair], a, b[0].words[pair], b[1].words[pair]);
        Math::mma(acc[1][pair], a, b[2].words[pair], b[3].words[pair]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float values[2 * kPairs];
#pragma unroll
      for (int c = 0; c < 2 * kPairs; ++c) values[c] = acc[i / 2][c / 2][c % 2 * 2 + i % 2];
      ptx::store_shared(
          staged + place((2 * quad_lane() + i % 2) * kStrip + i / 2 * 8 + quad(), warp()),
          WidePack<Element>::of(values));
    }
    // One sum from each column is enough to tell, and a product takes in two at once.
    float probe = 0.f;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      probe = fmaf(acc[i % 2][i / 2][0], acc[i % 2][i / 2][1], probe);
    return isfinite(probe);
  }

  __device__ void store(uint32_t staged, const Side& write, const Walk& walk) const {
    const int chunk = threadIdx.x % 8, length = write.length(walk.row),
              channels = p_.input.channels;
    const int end = first_channel_ + 8 * chunk < channels ? write.steps : 0;
    int t = walk.first() + threadIdx.x / 8 * p_.dilation;
    int64_t at = (walk.row * write.steps + t) * channels + first_channel_ + 8 * chunk;
#pragma unroll 2
    for (int line = threadIdx.x / 8; line < kTile && t < end; line += 32) {
      const auto sums = ptx::load_shared<WidePack<Element>>(staged + place(line, chunk));
      if (pass_.activation == Activation::kNone && t < length) {
        sums.store(static_cast<Element*>(write.data) + at);
      } else {
        float values[8];
        sums.unpack(values);
        finish<Element>(pass_, write.data, at, t < length, values);
      }
      t += 32 * p_.dilation, at += int64_t(32 * p_.dilation) * channels;
    }
  }

  const Problem& p_;
  const Pass& pass_;
  const int first_channel_;
  WidePack<Element> taps_[2 * kSteps] = {};
  float bias_[2 * kPairs] = {};
};

}  // namespace seqops::conv::toeplitz

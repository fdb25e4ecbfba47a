// A depthwise pass on tensor cores. The weights are banded matrices, from eight positions read to
// eight written, and each column of a product slides along its own strip.
#include "conv/toeplitz.cuh"

namespace seqops::conv::toeplitz {
namespace {

constexpr int kStages = 3;
constexpr int kWindowBytes = kWindow * 128, kSharedBytes = kStages * kWindowBytes + kTile * 128;

template <class Math>
__global__ __launch_bounds__(kThreads,
                             2) void toeplitz_convolution(const __grid_constant__ Problem p,
                                                          const __grid_constant__ Pass pass,
                                                          int slices) {
  using Element = typename Math::Element;
  extern __shared__ __align__(128) char shared[];
  const uint32_t windows = ptx::shared_address(shared), staged = windows + kStages * kWindowBytes;
  const Side &read = pass.transposed ? p.far : p.near, &write = pass.transposed ? p.near : p.far;
  const int channels = read.channels, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4,
            member = threadIdx.x % 4;
  Digits digits{blockIdx.x};
  const int first_channel = digits.take(ceil_div(channels, kChannels)) * kChannels,
            channel = first_channel + 8 * warp;
  const int slice = digits.take(slices), group = digits.rest;
  const int behind = pass.transposed ? (p.taps - 1) * p.dilation - p.padding : p.padding;
  Walk walk(p, write.steps, group, slice, slices), ahead = walk;
  const auto fill_next = [&](int stage) {
    if (ahead.left > 0)
      fill<kWindow, Element>(windows + stage * kWindowBytes, read, ahead.row, first_channel,
                             ahead.first() - behind, p.dilation);
    ptx::commit_copies();
    ahead.next();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) fill_next(stage);

  // Row `quad` of a product, in each channel, meets position 4i + member of the window.
  WidePack<Element> taps[2 * kSteps] = {};
  const Element* weights =
      static_cast<const Element*>(pass.weights) + int64_t(group) * p.taps * channels + channel;
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    const uint32_t tap = 4 * i + member - quad;
    if (tap < p.taps && channel < channels)
      taps[i] = taps[i].load(weights + (pass.transposed ? p.taps - 1 - tap : tap) * channels);
  }
  float bias[2 * kPairs] = {};
  if (pass.bias && channel < channels)
    load_into(bias, pass.bias + int64_t(group) * channels + channel);

#pragma unroll 1
  for (int stage = 0; walk.left > 0; walk.next(), stage = (stage + 1) % kStages) {
    ptx::await_copies<kStages - 2>();
    __syncthreads();
    fill_next((stage + kStages - 1) % kStages);

    float sum[2][kPairs][4];
#pragma unroll
    for (int i = 0; i < 8 * kPairs; ++i) sum[i / 16][i / 4 % kPairs][i % 4] = bias[i / 2 % 8];
    const auto inputs = [&](int i) {
      return ptx::load_shared<WidePack<Element>>(windows + stage * kWindowBytes +
                                                 place(quad * kStrip + 4 * i + member, warp));
    };
    WidePack<Element> b[4] = {{}, {}, inputs(0), inputs(1)};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      b[0] = b[2], b[1] = b[3], b[2] = inputs(2 * step + 2), b[3] = inputs(2 * step + 3);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint4 a =
            ptx::split_halves(taps[2 * step].words[pair], taps[2 * step + 1].words[pair]);
        Math::mma(sum[0][pair], a, b[0].words[pair], b[1].words[pair]);
        Math::mma(sum[1][pair], a, b[2].words[pair], b[3].words[pair]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float values[2 * kPairs];
#pragma unroll
      for (int c = 0; c < 2 * kPairs; ++c) values[c] = sum[i / 2][c / 2][c % 2 * 2 + i % 2];
      ptx::store_shared(staged + place((2 * member + i % 2) * kStrip + i / 2 * 8 + quad, warp),
                        WidePack<Element>::of(values));
    }

    __syncthreads();
    const int chunk = threadIdx.x % 8, length = write.length(walk.row);
    const int end = first_channel + 8 * chunk < channels ? write.steps : 0;
    int t = walk.first() + threadIdx.x / 8 * p.dilation;
    int64_t at = (walk.row * write.steps + t) * channels + first_channel + 8 * chunk;
#pragma unroll 2
    for (int line = threadIdx.x / 8; line < kTile && t < end; line += 32) {
      const auto sums = ptx::load_shared<WidePack<Element>>(staged + place(line, chunk));
      if (pass.activation == Activation::kNone && t < length) {
        sums.store(static_cast<Element*>(write.data) + at);
      } else {
        float values[8];
        sums.unpack(values);
        finish<Element>(pass, write.data, at, t < length, values);
      }
      t += 32 * p.dilation, at += int64_t(32 * p.dilation) * channels;
    }
  }
}

}  // namespace

void run(const Problem& p, const Pass& pass, cudaStream_t stream) {
  const int64_t columns = int64_t(p.groups) * ceil_div(p.near.channels, kChannels);
  const int64_t tiles =
      int64_t(p.rows) * tile_count((pass.transposed ? p.near : p.far).steps, p.dilation);
  const int slices =
      std::clamp<int64_t>(2 * device_attribute(cudaDevAttrMultiProcessorCount) / columns, 1, tiles);
  launch(p.format == Format::kFloat16 ? toeplitz_convolution<Float16Math>
                                      : toeplitz_convolution<Bfloat16Math>,
         {grid_size(columns * slices), kThreads, kSharedBytes}, stream, p, pass, slices);
}

}  // namespace seqops::conv::toeplitz

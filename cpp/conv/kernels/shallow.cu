// A convolution whose whole window fits 64 bytes, as on raw audio. Writing the output is all its
// cost, so a warp keeps its weights in registers, gathers windows directly, and stores its sums
// without a trip through shared memory.
#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {
namespace {

constexpr int kWarps = 4, kTiles = 8, kColumns = 8 * kTiles, kPositions = 512;

// The window takes kSteps MMAs of 32 bytes.
template <class Math, int kSteps>
__global__ __launch_bounds__(32 * kWarps,
                             4) void shallow_convolution(const __grid_constant__ Problem p,
                                                         const __grid_constant__ Pass pass) {
  using Element = typename Math::Element;
  constexpr int kPerWord = 4 / sizeof(Element), kWidth = kWide<Element>,
                kTilesPerStore = kWidth / 2;
  Digits digits{blockIdx.x};
  const int first_column =
      (digits.take(ceil_div(p.output.channels, kWarps * kColumns)) * kWarps + threadIdx.x / 32) *
      kColumns;
  const int first = digits.take(ceil_div(p.output.steps, kPositions)) * kPositions,
            instance = digits.rest / p.rows;
  const int64_t row = digits.rest;
  if (first_column >= p.output.channels) return;
  const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, channels = p.input.channels,
            depth = p.taps * channels;
  // The columns are ordered so that a lane's sums are runs of 16 bytes.
  const auto column = [&](int tile, int n) {
    return first_column + (tile / kTilesPerStore * 4 + n / 2) * kWidth + tile % kTilesPerStore * 2 +
           n % 2;
  };
  const auto word_of = [](const Element(&elements)[kPerWord]) {
    uint32_t word;
    memcpy(&word, elements, 4);
    return Math::prepare(word);
  };

  const Element* weights =
      static_cast<const Element*>(pass.weights) + int64_t(instance) * depth * p.output.channels;
  uint32_t b[2 * kSteps][kTiles];
  int reach[2 * kSteps][kPerWord],
      offset[2 * kSteps][kPerWord];  // of a lane's elements of a window
  float bias[kTiles][2];
#pragma unroll
  for (int w = 0; w < 2 * kSteps; ++w) {
    const int k = (4 * w + quad_lane) * kPerWord;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      reach[w][i] = k + i < depth ? (k + i) / channels * p.dilation - p.padding : INT32_MIN;
      offset[w][i] = (k + i) % channels;
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int n = column(tile, quad);
      Element elements[kPerWord];
#pragma unroll
      for (int i = 0; i < kPerWord; ++i)
        elements[i] = k + i < depth && n < p.output.channels
                          ? weights[(k + i) * p.output.channels + n]
                          : Element(0.f);
      b[w][tile] = word_of(elements);
      const int own = column(tile, 2 * quad_lane + w);
      if (w < 2)
        bias[tile][w] = pass.bias && own < p.output.channels
                            ? pass.bias[int64_t(instance) * p.output.channels + own]
                            : 0.f;
    }
  }

  const Element* from = static_cast<const Element*>(p.input.data) + row * p.input.steps * channels;
  const int input_length = p.input.length(row), output_length = p.output.length(row);
  // Each turn gathers the windows of the next, so that it need not wait for them.
  Element windows[2][2 * kSteps][kPerWord];
  const auto gather = [&](int start) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int t = min(start + quad + 8 * half, p.output.steps - 1);
      const int begin = p.starts ? max(p.starts[row * p.output.steps + t], 0) : 0;
#pragma unroll
      for (int e = 0; e < 2 * kSteps * kPerWord; ++e) {
        const int w = e / kPerWord, i = e % kPerWord, position = t * p.stride + reach[w][i];
        windows[half][w][i] = position >= begin && position < input_length
                                  ? from[int64_t(position) * channels + offset[w][i]]
                                  : Element(0.f);
      }
    }
  };
  gather(first);
#pragma unroll 1
  for (int start = first; start < min(first + kPositions, p.output.steps); start += 16) {
    const int t = start + quad;
    float acc[kTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) acc[i / 4][i % 4] = bias[i / 4][i % 2];
#pragma unroll
    for (int w = 0; w < 2 * kSteps; w += 2) {
      const uint4 a{word_of(windows[0][w]), word_of(windows[1][w]), word_of(windows[0][w + 1]),
                    word_of(windows[1][w + 1])};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) Math::mma(acc[tile], a, b[w][tile], b[w + 1][tile]);
    }
    gather(start + 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += kTilesPerStore) {
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = acc[tile + i / 2][2 * half + i % 2];
        const int position = t + 8 * half, n = column(tile, 2 * quad_lane);
        if (position < p.output.steps && n < p.output.channels) {
          finish<Element>(pass, p.output.data,
                          (row * p.output.steps + position) * p.output.channels + n,
                          position < output_length, values);
        }
      }
    }
  }
}

}  // namespace

void run_shallow(const Problem& p, const Pass& pass, cudaStream_t stream) {
  require_aligned(16, {p.output.data, pass.before_activation});
  const int64_t blocks = int64_t(p.instances) * p.rows * ceil_div(p.output.steps, kPositions) *
                         ceil_div(p.output.channels, kWarps * kColumns);
  with_math(p.format, [&]<class Math>(Math) {
    launch(p.taps * p.input.channels * element_bytes(p.format) > 32 ? shallow_convolution<Math, 2>
                                                                    : shallow_convolution<Math, 1>,
           {grid_size(blocks), 32 * kWarps}, stream, p, pass);
  });
}

}  // namespace seqops::conv

// A convolution whose whole window fits 64 bytes, as on raw audio. Writing the output is all its
// cost, so a warp keeps its weights in registers, gathers windows directly, and stores its sums
// without a trip through shared memory.
#pragma once

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {

// One warp's channels of one row. A window takes kSteps MMAs of kMmaBytes.
template <class Math, int kSteps>
class ShallowWarp {
  using Element = typename Math::Element;
  static constexpr int kTiles = kShallowColumns / 8, kWords = 2 * kSteps,
                       kPerWord = 4 / sizeof(Element);
  static constexpr int kWidth = kWide<Element>, kTilesPerStore = kWidth / 2;

 public:
  using Accumulators = float[kTiles][4];

  __device__ ShallowWarp(const Problem& p, const Pass& pass, int64_t row, int first_column)
      : p_(p),
        pass_(pass),
        row_(row),
        first_column_(first_column),
        input_length_(p.input.length(row)),
        output_length_(p.output.length(row)) {
    const int channels = p.input.channels, columns = p.output.channels, window = p.taps * channels;
    const int64_t instance = uint32_t(row) / p.rows;
    const Element* weights =
        static_cast<const Element*>(pass.weights) + instance * window * columns;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int k = (4 * w + quad_lane()) * kPerWord;
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) {
        reach_[w][i] = k + i < window ? (k + i) / channels * p.dilation - p.padding : INT32_MIN;
        channel_[w][i] = (k + i) % channels;
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int n = column(tile, quad()), own = column(tile, 2 * quad_lane() + w);
        Element elements[kPerWord];
#pragma unroll
        for (int i = 0; i < kPerWord; ++i)
          elements[i] = k + i < window && n < columns ? weights[(k + i) * columns + n] : Element{};
        b_[w][tile] = word_of(elements);
        if (w < 2)
          bias_[tile][w] = pass.bias && own < columns ? pass.bias[instance * columns + own] : 0.f;
      }
    }
  }

  // Starts loading the windows of 16 positions.
  __device__ void gather(int start) {
    const int channels = p_.input.channels;
    const Element* from =
        static_cast<const Element*>(p_.input.data) + row_ * p_.input.steps * channels;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int t = min(start + quad() + 8 * half, p_.output.steps - 1);
      const int begin = p_.starts ? max(p_.starts[row_ * p_.output.steps + t], 0) : 0;
#pragma unroll
      for (int e = 0; e < kWords * kPerWord; ++e) {
        const int w = e / kPerWord, i = e % kPerWord, position = t * p_.stride + reach_[w][i];
        windows_[half][w][i] = position >= begin && position < input_length_
                                   ? from[int64_t(position) * channels + channel_[w][i]]
                                   : Element{};
      }
    }
  }

  __device__ void multiply(Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) acc[i / 4][i % 4] = bias_[i / 4][i % 2];
#pragma unroll
    for (int w = 0; w < kWords; w += 2) {
      const uint4 a{word_of(windows_[0][w]), word_of(windows_[1][w]), word_of(windows_[0][w + 1]),
                    word_of(windows_[1][w + 1])};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        Math::mma(acc[tile], a, b_[w][tile], b_[w + 1][tile]);
    }
  }

  __device__ void store(const Accumulators& acc, int start) const {
    const Side& output = p_.output;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += kTilesPerStore) {
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = acc[tile + i / 2][2 * half + i % 2];
        const int t = start + quad() + 8 * half, n = column(tile, 2 * quad_lane());
        if (t < output.steps && n < output.channels)
          finish<Element>(pass_, output.data, (row_ * output.steps + t) * output.channels + n,
                          t < output_length_, values);
      }
    }
  }

 private:
  __device__ static int quad() { return threadIdx.x % 32 / 4; }
  __device__ static int quad_lane() { return threadIdx.x % 4; }

  // The columns are ordered so that a lane's sums are runs of 16 bytes.
  __device__ int column(int tile, int n) const {
    return first_column_ + (tile / kTilesPerStore * 4 + n / 2) * kWidth +
           tile % kTilesPerStore * 2 + n % 2;
  }

  __device__ static uint32_t word_of(const Element (&elements)[kPerWord]) {
    uint32_t word;
    memcpy(&word, elements, 4);
    return Math::prepare(word);
  }

  const Problem& p_;
  const Pass& pass_;
  const int64_t row_;
  const int first_column_, input_length_, output_length_;
  uint32_t b_[kWords][kTiles];
  float bias_[kTiles][2];
  int reach_[kWords][kPerWord], channel_[kWords][kPerWord];  // of a lane's elements of a window
  Element windows_[2][kWords][kPerWord];
};

template <class Math, int kSteps, Activation kActivation>
__global__ __launch_bounds__(32 * kShallowWarps, 4) void shallow_convolution(
    const __grid_constant__ PassArguments arguments) {
  const Problem& p = arguments.problem;
  const Pass pass = specialised<kActivation>(arguments.pass);
  Digits digits{blockIdx.x};
  const int column_tile = digits.take(ceil_div(p.output.channels, kShallowWarps * kShallowColumns));
  const int first_column = (column_tile * kShallowWarps + threadIdx.x / 32) * kShallowColumns;
  const int first = digits.take(ceil_div(p.output.steps, kShallowPositions)) * kShallowPositions;
  if (first_column >= p.output.channels) return;

  ShallowWarp<Math, kSteps> warp(p, pass, digits.rest, first_column);
  warp.gather(first);
#pragma unroll 1
  for (int start = first; start < min(first + kShallowPositions, p.output.steps); start += 16) {
    typename ShallowWarp<Math, kSteps>::Accumulators acc;
    warp.multiply(acc);
    // The next windows arrive while this turn's sums are stored.
    warp.gather(start + 16);
    warp.store(acc, start);
  }
}

}  // namespace seqops::conv

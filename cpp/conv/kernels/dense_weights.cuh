// The weight gradient of a dense or grouped convolution, as an implicit GEMM. A row is a
// tap and an input channel, a column is an output channel, and K runs over examples and output
// positions. One more row reads ones, and so becomes the bias gradient.
#pragma once

#include "conv/kernels/arguments.h"
#include "device/tile_gemm.cuh"

namespace seqops::conv {

template <class Element>
constexpr uint32_t kOnes = sizeof(Element) == 4               ? 0x3f800000
                           : std::is_same_v<Element, Float16> ? 0x3c003c00
                                                              : 0x3f803f80;

// One side's elements for the output positions of a stage. No stage spans two examples.
template <class Stage, class Element, bool kInput, bool kStarts>
struct PositionSource {
  const Problem& p;
  const Element* channel;  // null for a row or column outside the GEMM
  uint32_t constant;
  int offset;  // of the thread's tap
  int64_t row, last_row;
  int first;
  // Of the example: what output position 0 reads, the step from there, and the output positions
  // that read.
  const Element* origin;
  int64_t step;
  int begin;
  uint32_t count;

  __device__ void enter() {
    const Side& side = kInput ? p.input : p.output;
    int end = channel && row <= last_row ? p.output.length(row) : 0;
    begin = 0;
    if (kInput && !constant && end > 0) {
      begin = ceil_div(max(-offset, 0), p.stride);
      end = min(end, ceil_div(max(p.input.length(row) - offset, 0), p.stride));
    }
    count = max(end - begin, 0);
    origin = channel + (row * side.steps + offset) * side.channels;
    step = int64_t(kInput ? p.stride : 1) * side.channels;
  }

  __device__ Copy at(int copy) const {
    const int t = first + Stage::line(0), further = copy * Stage::kLinesPerPass;
    bool inside = uint32_t(t + further - begin) < count;
    if constexpr (kStarts)
      inside = inside && (constant || (t + further) * p.stride + offset >=
                                          p.starts[row * p.output.steps + t + further]);
    return {origin + t * step + further * step, inside};
  }

  __device__ void next() {
    first += Stage::kLines;
    if (first >= p.output.steps) first = 0, ++row, enter();
  }
};

template <class Math, int kColumns>
using WeightGemm = TileGemm<Math, kColumns, Major::kMN, Major::kMN>;

template <class Math, int kColumns, bool kStarts>
__global__ __launch_bounds__(
    kTileThreads,
    WeightGemm<Math, kColumns>::kBlocksAtOnce) void dense_weight_gradient(const __grid_constant__
                                                                              GradientArguments
                                                                                  arguments) {
  using Gemm = WeightGemm<Math, kColumns>;
  const Problem& p = arguments.problem;
  const WeightSums& sums = arguments.sums;
  using Element = typename Gemm::Element;
  const int input_channels = p.input.channels / p.groups, columns = p.output.channels / p.groups;
  const int weight_rows = p.taps * input_channels;
  Digits digits{blockIdx.x};
  const int first_column = digits.take(ceil_div(columns, Gemm::kN)) * Gemm::kN;
  const int first_row = digits.take(weight_rows / Gemm::kM + 1) * Gemm::kM;
  const int group = digits.take(p.groups), split = digits.take(sums.splits), instance = digits.rest;

  const int per_example = ceil_div(p.output.steps, Gemm::kK);
  const int64_t all_stages = int64_t(p.rows) * per_example;
  const int64_t first_stage = all_stages * split / sums.splits;
  const int stages = all_stages * (split + 1) / sums.splits - first_stage;
  const int64_t row = int64_t(instance) * p.rows + first_stage / per_example;
  const int64_t last_row = int64_t(instance + 1) * p.rows - 1;
  const int first = first_stage % per_example * Gemm::kK;

  const int m = first_row + Gemm::A::column(), n = first_column + Gemm::B::column();
  const Element* input =
      static_cast<const Element*>(p.input.data) + group * input_channels + m % input_channels;
  const Element* output = static_cast<const Element*>(p.output.data) + group * columns + n;
  PositionSource<typename Gemm::A, Element, true, kStarts> a{
      p,
      m <= weight_rows ? input : nullptr,
      m == weight_rows ? kOnes<Element> : 0,
      m / input_channels * p.dilation - p.padding,
      row,
      last_row,
      first};
  PositionSource<typename Gemm::B, Element, false, false> b{
      p, n < columns ? output : nullptr, 0, 0, row, last_row, first};
  a.enter(), b.enter();
  const float* tile = Gemm::run(stages, a, b);

  const int64_t part = int64_t(instance) * sums.splits + split;
  for (int i = 4 * threadIdx.x; i < Gemm::kM * Gemm::kN; i += 4 * Gemm::kThreads) {
    const int line = first_row + i / Gemm::kN, column = first_column + i % Gemm::kN;
    if (line > weight_rows || column >= columns) continue;
    float* to = sums.data + (part * (weight_rows + 1) + line) * p.output.channels;
    WidePack<float>::load(tile + i / Gemm::kN * Gemm::kSumStride + i % Gemm::kN)
        .store(to + group * columns + column);
  }
}

}  // namespace seqops::conv

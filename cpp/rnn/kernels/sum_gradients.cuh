// Turns the partial sums of weight_gradient.cuh into the weights' gradients.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "rnn/kernels/weight_gradient_plan.h"

namespace seqops::rnn {

// Adds up the splits in a fixed order, and puts each sum where the weights have it. A thread takes
// four columns of kRows rows, so that it has many loads in flight even with few splits. Without the
// bound of one block, ptxas would save registers by waiting for each load in turn.
template <class Result, int kRows>
__global__ __launch_bounds__(kSummingThreads, 1) void sum_gradients(
    const __grid_constant__ SummingArguments arguments) {
  constexpr int kSplitsAtOnce = std::max(12 / kRows, 4);
  const GradientShape& shape = arguments.shape;
  Digits blocks{blockIdx.x};
  Digits threads{blocks.take(arguments.layer_blocks(kRows)) * kSummingThreads + threadIdx.x};
  const int width = shape.width(), ways = arguments.ways(), way = threads.take(ways);
  const int place = 4 * threads.take(width / 4), left_column = kRows * threads.rest;
  const int64_t layer = blocks.rest;

  float sums[kRows][4] = {};
  const uint32_t split_floats = shape.split_floats();  // the workspace is small
  const float* from =
      arguments.partial_sums + layer * shape.layer_floats() + left_column * width + place;
#pragma unroll 1
  for (int first = way; first < arguments.splits; first += kSplitsAtOnce * ways) {
    Pack<float, 4> parts[kSplitsAtOnce * kRows] = {};
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce * kRows; ++i) {
      const int split = first + i / kRows * ways;
      if (split < arguments.splits)
        parts[i] = parts[i].load(from + split * split_floats + i % kRows * width);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSplitsAtOnce * kRows; ++i)
      sums[i / 4 % kRows][i % 4] += parts[i / 4][i % 4];
  }
  for (int apart = 1; apart < ways; apart *= 2) {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i)
      sums[i / 4][i % 4] += __shfl_xor_sync(ptx::kAllLanes, sums[i / 4][i % 4], apart);
  }

  const int h_row = left_column - shape.input_panels() * kPanelSide;
  const int row = h_row < 0 ? left_column : h_row, rows = h_row < 0 ? shape.inputs : shape.units;
  if (way > 0 || row >= rows) return;  // kRows divides `rows`
  const int row_size = shape.gates * shape.units;
  Result* to = static_cast<Result*>(h_row < 0 ? arguments.d_w_ih : arguments.d_w_hh) +
               (layer * rows + row) * row_size;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = column_at(place + i);
    const int of_extra = column - shape.gate_panels() * kPanelSide;
    const int unit = of_extra < 0 ? column / shape.gates : of_extra;
    const int gate = of_extra < 0 ? column % shape.gates : shape.gates - 1;
    // Of a split gate, each weight has only its own side.
    const bool is_own = !shape.has_extra || gate < shape.gates - 1 || (h_row < 0) == (of_extra < 0);
    if (unit >= shape.units || !is_own) continue;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      to[r * row_size + (shape.by_gate ? column : gate * shape.units + unit)] = Result(sums[r][i]);
  }
}

}  // namespace seqops::rnn

// Turns the partial sums of weight_gradient.cuh into the weights' gradients.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "rnn/kernels/weight_gradient_plan.h"

namespace seqops::rnn {

// Adds up the splits in a fixed order, and puts each sum where the weights have it. Without the
// bound of one block, ptxas would save registers by waiting for each load in turn.
template <class Result>
__global__ __launch_bounds__(kSummingThreads, 1) void sum_gradients(
    const __grid_constant__ SummingArguments arguments) {
  const GradientShape& shape = arguments.shape;
  Digits digits{blockIdx.x};
  const uint32_t thread = digits.take(arguments.layer_blocks()) * kSummingThreads + threadIdx.x;
  const uint32_t ways = arguments.ways(), at = thread / ways * 4;
  const int64_t layer = digits.rest;
  const int h_row = at / shape.width() - shape.input_panels() * kPanelSide;
  const int row = h_row < 0 ? at / shape.width() : h_row,
            rows = h_row < 0 ? shape.inputs : shape.units;

  float sums[4] = {};
  const uint32_t split_floats = shape.split_floats();  // the workspace is small
  const float* from = arguments.partial_sums + layer * shape.layer_floats() + at;
#pragma unroll 1
  for (int first = thread % ways; first < arguments.splits; first += kSplitsAtOnce * ways) {
    Pack<float, 4> parts[kSplitsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + i * ways;
      if (split < arguments.splits) parts[i] = parts[i].load(from + split * split_floats);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSplitsAtOnce; ++i) sums[i % 4] += parts[i / 4][i % 4];
  }
  for (uint32_t apart = 1; apart < ways; apart *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ptx::kAllLanes, sum, apart);
  }
  if (thread % ways > 0 || row >= rows) return;
  Result* to = static_cast<Result*>(h_row < 0 ? arguments.d_w_ih : arguments.d_w_hh) +
               (layer * rows + row) * shape.gates * shape.units;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = column_at(at % shape.width() + i);
    const int of_extra = column - shape.gate_panels() * kPanelSide;
    const int unit = of_extra < 0 ? column / shape.gates : of_extra;
    const int gate = of_extra < 0 ? column % shape.gates : shape.gates - 1;
    // Of a split gate, each weight has only its own side.
    const bool is_own = !shape.has_extra || gate < shape.gates - 1 || (h_row < 0) == (of_extra < 0);
    const int place = shape.by_gate ? column : gate * shape.units + unit;
    if (unit < shape.units && is_own) to[place] = Result(sums[i]);
  }
}

}  // namespace seqops::rnn

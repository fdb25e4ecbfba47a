// The order in which the streamed kernel reads the weights, and the kernel that puts them in it.
#pragma once

#include "device/math.cuh"
#include "rnn/kernels/stages.cuh"
#include "rnn/kernels/streamed_plan.h"

namespace seqops::rnn {

constexpr int kBackwardRun = 8;

// Writes the weights as stages. A block moves a square of one gate's, and forward transposes it.
template <class Math>
__global__ void lay_out_weights(const __grid_constant__ StreamedArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const StreamedPlan& plan = arguments.plan;
  __shared__ float square[kSquare][kSquare + 1];
  Digits digits{blockIdx.x};
  const int unit = kSquare * digits.take(ceil_div(p.units, kSquare)), gate = digits.take(p.gates);
  const int source = kSquare * digits.take(ceil_div(p.units, kSquare));
  const int64_t layer = digits.rest;
  const int line = threadIdx.x / (kSquare / 4), along = threadIdx.x % (kSquare / 4) * 4;
  float values[4] = {};
  const auto store = [&](int column, int k, int run) {
    const int64_t tile = layer * plan.column_tiles + column / plan.columns;
    as_operand<Math>(values).store(p.workspace + tile * plan.stages * plan.columns * kLineBytes +
                                   place_in_stages(gemm_column(column % plan.columns, run),
                                                   k * sizeof(Element), plan.columns));
  };

  if (source + line < p.units && unit + along < p.units) {
    load_into(values, static_cast<const Element*>(p.weights) +
                          ((layer * p.units + source + line) * p.gates + gate) * p.units + unit +
                          along);
    if (p.backward) store(source + line, gate * p.units + unit + along, kBackwardRun);
  }
  if (p.backward) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) square[along + i][line] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = square[line][along + i];
  if (unit + line < p.units && source + along < p.units)
    store((unit + line) * p.gates + gate, source + along, kUnitsPerThread * p.gates);
}

}  // namespace seqops::rnn

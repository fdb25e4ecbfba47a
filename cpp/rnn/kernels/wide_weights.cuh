// How a block of the wide kernel lays out its own weights, before the first round.
#pragma once

#include "rnn/kernels/wide_block.cuh"

namespace seqops::rnn {

// Forward, a tile's columns go gate by gate. A thread moves 4 columns by 16 bytes of K at a time,
// and neighbouring threads read neighbouring parts of w_hh. All that pads the GEMM is zero.
//
// Every row group writes the same bytes to the workspace, so none has to wait for another.
template <class Block>
__device__ void lay_out_own_weights(const Block& block) {
  using Element = typename Block::Element;
  using Four = Pack<Element, 4>;
  constexpr WidePlan kPlan = Block::kPlan;
  constexpr int kDepth = kWide<Element>, kUnits = Block::kUnits;
  constexpr int kGates = Block::Cell::kGates, kWidth = kGates * kUnits;
  constexpr int kAcross = kPlan.columns / 4, kAlong = kPlan.stages * kLineBytes / kVectorBytes;
  const Element* weights =
      static_cast<const Element*>(block.problem.weights) + int64_t(block.layer) * kUnits * kWidth;
  const int first_unit = block.column_tile * kPlan.units;

#pragma unroll 2
  for (uint32_t item = threadIdx.x; item < kAcross * kAlong; item += kPlan.threads()) {
    const int column = 4 * (Block::kBackward ? item / kAlong : item % kAcross);
    const int chunk = Block::kBackward ? item % kAlong : item / kAcross;
    const int k = (block.split * kAlong + chunk) * kDepth;
    const int unit = first_unit + column % kPlan.units, gate = column / kPlan.units;
    const bool real =
        unit < kUnits && (Block::kBackward ? gate == 0 && k < kWidth : gate < kGates && k < kUnits);
    Four loaded[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int64_t at = Block::kBackward ? int64_t(unit + i % 4) * kWidth + k + i / 4 * 4
                                          : int64_t(k + i) * kWidth + gate * kUnits + unit;
      if (real) loaded[i] = Four::load(weights + at);
    }

    const int stage = chunk / (kLineBytes / kVectorBytes);
    char* to = stage < kPlan.held_stages
                   ? wide_shared + kPlan.held_start() + stage * kPlan.weight_bytes()
                   : block.streamed_weights() + (stage - kPlan.held_stages) * kPlan.weight_bytes();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float values[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        values[i] = Block::kBackward ? loaded[i / 4 * 4 + c][i % 4] : loaded[i][c];
      const int line = gemm_column(column + c, Block::run_at(column));
      as_operand<typename Block::Math>(values).store(
          to + place_in_stages(line, chunk * kVectorBytes % kLineBytes, 0));
    }
  }
  if constexpr (Block::kStreams) __threadfence(), ptx::fence_proxy_async_global();
  ptx::fence_proxy_async_shared();
}

}  // namespace seqops::rnn

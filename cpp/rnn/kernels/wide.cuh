// The wide kernel, for large layers with many rows on Hopper: tiles of up to 64 rows go through
// wgmma, by weights that stay in shared memory as far as they fit. One cooperative launch takes all
// steps, and its blocks wait for each other on counters in L2. docs/kernels.md has a picture.
#pragma once

#include "rnn/kernels/wide_cells.cuh"
#include "rnn/kernels/wide_gemm.cuh"
#include "rnn/kernels/wide_weights.cuh"

namespace seqops::rnn {

// Raising a counter waits for all the block's stores to reach L2. So two warps of their own take
// turns at that, and the cells go on to the next tile.
template <class Block>
__device__ void announce_batches(const Block& block, int first) {
  const int steps = block.steps();
  if (threadIdx.x % 32 > 0) return;
  for (int round = 0; round <= steps; ++round) {
#pragma unroll 1
    for (int batch = first; batch < Block::kPlan.batches(); batch += 2) {
      ptx::mbarrier_wait(block.written(batch), round & 1);
      ptx::raise_counter(block.counter(batch));
      if (Block::kPlan.visits() == 1) ptx::mbarrier_arrive(block.announced());
    }
  }
}

// The whole block calls this. The cell threads call `run_cells(thread)`.
template <class Block, class RunCells>
__device__ __forceinline__ void take_wide_roles(const Block& block, RunCells run_cells) {
  constexpr WidePlan kPlan = Block::kPlan;
  if (threadIdx.x == 0) block.set_up_barriers();
  lay_out_own_weights(block);
  kPlan.cluster() > 1 ? ptx::cluster_sync() : __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  constexpr int kFirstCellWarp = 4 * (1 + kPlan.gemm_groups);
  if (warp < 4) {
    ptx::setmaxnreg<kPlan.launch_registers(), WidePlan::kHelperRegisters>();
    if (warp == 0) fill_operands(block);
    if (Block::kStreams && warp == 1) fill_weights(block);
    if (warp >= 2) announce_batches(block, warp - 2);
  } else if (warp < kFirstCellWarp) {
    ptx::setmaxnreg<kPlan.launch_registers(), kPlan.gemm_registers()>();
    GemmWarpgroup<Block>(block, warp / 4 - 1).run();
  } else {
    ptx::setmaxnreg<kPlan.launch_registers(), kPlan.cell_registers()>();
    run_cells(threadIdx.x - 32 * kFirstCellWarp);
  }
  // No block may leave while the others of its cluster still have to arrive at its barriers.
  if constexpr (kPlan.cluster() > 1) ptx::cluster_sync();
}

template <class Config>
__global__ __launch_bounds__(Config::kPlan.threads(), 1) void wide_recurrence(
    const __grid_constant__ WideArguments arguments) {
  using Block = WideBlock<Config>;
  const Problem problem = specialised<Config>(arguments.problem);
  const Block block(problem, arguments);
  take_wide_roles(block, [&](uint32_t thread) { WideCells<Block>(block, thread).run(); });
}

}  // namespace seqops::rnn

// The fused kernel, for small layers with many rows on Hopper. Going forward it also does the
// input's GEMM, so that side of the gates never reaches global memory. docs/kernels.md has a
// picture.
#pragma once

#include "rnn/kernels/fused_backward.cuh"
#include "rnn/kernels/fused_copies.cuh"
#include "rnn/kernels/fused_forward.cuh"

namespace seqops::rnn {

template <class Config, int kThreads = Config::kPlan.threads(),
          int kBlocks = Config::kPlan.resident_blocks>
__global__ __launch_bounds__(kThreads, kBlocks) void fused_recurrence(
    const __grid_constant__ FusedArguments arguments) {
  using Block = FusedBlock<Config>;
  constexpr FusedPlan kPlan = Config::kPlan;
  Problem problem = specialised<Config>(arguments.problem);
  if (!Config::kLengths) problem.lengths = nullptr;
  if (Config::kLengths) __builtin_assume(problem.lengths != nullptr);
  const Block block(problem, arguments);
  if (Config::kAnnounces) ptx::launch_dependents();
  block.set_up();
  kPlan.blocks > 1 ? ptx::cluster_sync() : __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < 4 * kPlan.groups) {
    ptx::setmaxnreg<kPlan.launch_registers(), kPlan.cell_registers()>();
    using Pass = std::conditional_t<Config::kBackward, FusedBackward<Block>, FusedForward<Block>>;
    Pass(block, kPlan.groups > 1 ? warp / 4 : 0).run();
  } else {
    ptx::setmaxnreg<kPlan.launch_registers(), FusedPlan::kCopierRegisters>();
    if (warp % 4 == 0) load_stages(block);
    if (warp % 4 == 1) store_stages(block);
  }
  // No block may leave while its copies to the others are under way.
  if constexpr (kPlan.blocks > 1) ptx::cluster_sync();
}

}  // namespace seqops::rnn

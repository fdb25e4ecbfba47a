// The persistent kernel: weights stay on chip for the whole sequence, in one block, one cluster or
// the whole card.
//
// Its warps have two roles, and a tile of rows passes back and forth between them. While one
// tile is with the cells or on its way between blocks, the GEMM warps serve the next. Each role
// picks its own variant at the start, so the variants add up rather than multiply.
#pragma once

#include "rnn/kernels/cell_warps.cuh"
#include "rnn/kernels/gemm_warps.cuh"
#include "rnn/persistent.h"

namespace seqops::rnn {

// Hopper can move registers from the cells to the weights, which makes room for more cell threads.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kCellThreads = 256;
#else
constexpr int kCellThreads = 128;
#endif
constexpr int kGemmRegisters = 168, kCellRegisters = 88;

template <class Math, int kIndex = 0, class BlockGroup>
__device__ __forceinline__ void run_gemm(const BlockGroup& group, int warp, int steps) {
  constexpr Holding kHeld = kHoldings[kIndex];
  if constexpr (is_compiled(kHeld, BlockGroup::kScope, BlockGroup::kBackward,
                            sizeof(typename Math::Element))) {
    if (group.plan.holding == kIndex)
      return GemmWarp<Math, BlockGroup, kHeld>(group, warp).run(steps);
  }
  if constexpr (kIndex + 1 < kHoldingCount) run_gemm<Math, kIndex + 1>(group, warp, steps);
}

template <class Math, bool kBackward, Scope kScope>
__global__ __launch_bounds__(32 * kMaxGemmWarps + kCellThreads, 1) void persistent_recurrence(
    const __grid_constant__ PersistentArguments arguments) {
#if __CUDA_ARCH__ < 900
  // Without the return, the compiler would optimise all that follows and only then drop it.
  if constexpr (kScope == Scope::kCluster) return __trap();
#endif
  const BlockGroup<kBackward, kScope> group(arguments);
  const Plan& plan = arguments.plan;
  // Zero weights meet the operand's padding, which must therefore hold no NaN.
  for (int at = kBarrierBytes + 16 * threadIdx.x;
       at < (kBackward ? plan.spilled_start : plan.sums_start); at += 16 * blockDim.x) {
    *reinterpret_cast<uint4*>(persistent_shared + at) = {};
  }
  if (kScope == Scope::kCluster && threadIdx.x < 2 * plan.tiles) {
    ptx::mbarrier_init(group.byte_barrier(threadIdx.x / 2, threadIdx.x), 1);
  }
  const int steps = group.steps();
  kScope == Scope::kCluster ? ptx::cluster_sync() : __syncthreads();

  // Through a shuffle, the compiler knows that the role is the same for a whole warp.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / 32, 0);
  if (warp < kMaxGemmWarps) {
    ptx::setmaxnreg_inc<kGemmRegisters>();
    if (warp < plan.gemm_warps) run_gemm<Math>(group, warp, steps);
  } else {
    ptx::setmaxnreg_dec<kCellRegisters>();
    const ThreadCoords coords(plan, threadIdx.x - 32 * kMaxGemmWarps,
                              sizeof(typename Math::Element));
    if (coords.tile < plan.tiles) {
      with_cell<Math::kExact>(arguments.problem.cell, [&]<class Cell>(Cell) {
        if (plan.units_per_thread == 4) {
          run_cells<Math, Cell, 4>(group, coords, steps);
        } else if (plan.units_per_thread == 2) {
          run_cells<Math, Cell, 2>(group, coords, steps);
        } else {
          run_cells<Math, Cell, 1>(group, coords, steps);
        }
      });
    }
  }
  // No block may leave while its stores to the others are under way.
  if (kScope == Scope::kCluster) ptx::cluster_sync();
}

template <class Math, Scope kScope>
PersistentKernel persistent_kernel(bool backward) {
  return backward ? persistent_recurrence<Math, true, kScope>
                  : persistent_recurrence<Math, false, kScope>;
}

}  // namespace seqops::rnn

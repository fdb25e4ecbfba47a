// The resident kernel: weights stay on chip for the whole sequence, in one block, one cluster or
// the whole card.
//
// Its warps have two roles, and a tile of rows passes back and forth between them. While one
// tile is with the cells or on its way between blocks, the product warps serve the next. Each role
// picks its own variant at the start, so the variants add up rather than multiply.
#pragma once

#include "rnn/resident.h"
#include "rnn/resident_cells.cuh"
#include "rnn/resident_product.cuh"

namespace seqops::rnn {

// Hopper can move registers from the cells to the weights, which makes room for more cell threads.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kCellThreads = 256;
#else
constexpr int kCellThreads = 128;
#endif
constexpr int kProductRegisters = 168, kCellRegisters = 88;

template <class Math, int kIndex = 0, class Team>
__device__ __forceinline__ void run_product(const Team& team, int warp, int steps) {
  constexpr Holding kHeld = kHoldings[kIndex];
  if constexpr (is_compiled(kHeld, Team::kHome, Team::kBackward, sizeof(typename Math::Element))) {
    if (team.plan.holding == kIndex) return ProductWarp<Math, Team, kHeld>(team, warp).run(steps);
  }
  if constexpr (kIndex + 1 < kHoldingCount) run_product<Math, kIndex + 1>(team, warp, steps);
}

template <class Math, bool kBackward, Home kHome>
__global__ __launch_bounds__(32 * kMaxProductWarps + kCellThreads, 1) void resident_recurrence(
    const __grid_constant__ ResidentArguments arguments) {
#if __CUDA_ARCH__ < 900
  // Without the return, the compiler would optimise all that follows and only then drop it.
  if constexpr (kHome == Home::kCluster) return __trap();
#endif
  const Team<kBackward, kHome> team(arguments);
  const Plan& plan = arguments.plan;
  // Zero weights meet the operand's padding, which must therefore hold no NaN.
  for (int at = kBarrierBytes + 16 * threadIdx.x;
       at < (kBackward ? plan.spilled_start : plan.sums_start); at += 16 * blockDim.x) {
    *reinterpret_cast<uint4*>(resident_shared + at) = {};
  }
  if (kHome == Home::kCluster && threadIdx.x < 2 * plan.tiles) {
    ptx::mbarrier_init(team.byte_barrier(threadIdx.x / 2, threadIdx.x), 1);
  }
  const int steps = team.steps();
  kHome == Home::kCluster ? ptx::cluster_sync() : __syncthreads();

  // Through a shuffle, the compiler knows that the role is the same for a whole warp.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / 32, 0);
  if (warp < kMaxProductWarps) {
    ptx::setmaxnreg_inc<kProductRegisters>();
    if (warp < plan.product_warps) run_product<Math>(team, warp, steps);
  } else {
    ptx::setmaxnreg_dec<kCellRegisters>();
    const Seat seat(plan, threadIdx.x - 32 * kMaxProductWarps, sizeof(typename Math::Element));
    if (seat.tile < plan.tiles) {
      with_cell<Math::kExact>(arguments.problem.cell, [&]<class Cell>(Cell) {
        if (plan.strand == 4) {
          run_cells<Math, Cell, 4>(team, seat, steps);
        } else if (plan.strand == 2) {
          run_cells<Math, Cell, 2>(team, seat, steps);
        } else {
          run_cells<Math, Cell, 1>(team, seat, steps);
        }
      });
    }
  }
  // No block may leave while its stores to the others are under way.
  if (kHome == Home::kCluster) ptx::cluster_sync();
}

template <class Math, Home kHome>
ResidentKernel resident_kernel(bool backward) {
  return backward ? resident_recurrence<Math, true, kHome>
                  : resident_recurrence<Math, false, kHome>;
}

}  // namespace seqops::rnn

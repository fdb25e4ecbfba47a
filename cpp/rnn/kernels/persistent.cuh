// The persistent kernel: weights stay on chip for the whole sequence, in one block, one cluster or
// the whole card. docs/kernels.md has a picture.
//
// Its warps have two roles, and a tile of rows passes back and forth between them. While one
// tile is with the cells or on its way between blocks, the GEMM warps serve the next.
#pragma once

#include "rnn/kernels/cell_warps.cuh"
#include "rnn/kernels/cluster_exchange.cuh"
#include "rnn/kernels/gemm_warps.cuh"
#include "rnn/kernels/grid_exchange.cuh"

namespace seqops::rnn {

// The whole block calls this. The GEMM warps multiply each tile `count_rounds()` times, and the
// cell warps call `run_cells<OperandSender, SumReceiver>(coords, rounds)`.
template <bool kMultiplies, class Group, class CountRounds, class RunCells>
__device__ __forceinline__ void take_roles(const Group& group, CountRounds count_rounds,
                                           RunCells run_cells) {
  constexpr KernelPlan kPlan = Group::kPlan;
  constexpr bool kCluster = kPlan.scope == Scope::kCluster;
  using Local = BlockExchange<Group>;
  using Crossing = std::conditional_t<
      kCluster, ClusterExchange<Group>,
      std::conditional_t<kPlan.scope == Scope::kGrid, GridExchange<Group>, Local>>;
  using Operand = std::conditional_t<Group::kBackward, Local, Crossing>;
  using Sums = std::conditional_t<Group::kBackward, Crossing, Local>;

  // Zero weights meet the operand's padding, which must therefore hold no NaN.
  for (int at = kBarrierBytes + 16 * threadIdx.x; at < kPlan.sums_start;
       at += 16 * block_threads(kArchitecture)) {
    *reinterpret_cast<uint4*>(persistent_shared + at) = {};
  }
  const int rounds = count_rounds();
  if constexpr (kCluster) {
    Crossing::set_up(group);
    ptx::cluster_sync();
  } else {
    __syncthreads();
  }

  const int warp = ptx::uniform(threadIdx.x / 32);
  constexpr RegisterSplit kRegisters(kPlan);
  if (warp < 4 * kRegisters.gemm_groups) {
    ptx::setmaxnreg<RegisterSplit::kAtLaunch, kRegisters.gemm>();
    using Warp = GemmWarp<typename Operand::OperandReceiver, typename Sums::SumSender, Group>;
    if (kMultiplies && warp < kPlan.gemm_warps) Warp(group, warp).run(rounds);
  } else if (warp < kMaxGemmWarps || warp >= kMaxGemmWarps + 4 * kRegisters.cell_groups) {
    ptx::setmaxnreg<RegisterSplit::kAtLaunch, RegisterSplit::kIdle>();
  } else {
    ptx::setmaxnreg<RegisterSplit::kAtLaunch, kRegisters.cell>();
    if (warp - kMaxGemmWarps < kPlan.tiles * kPlan.tile_threads / 32) {
      const ThreadCoords<Group> coords(threadIdx.x - 32 * kMaxGemmWarps);
      run_cells.template operator()<typename Operand::OperandSender, typename Sums::SumReceiver>(
          coords, rounds);
    }
  }
  // No block may leave while its stores to the others are under way.
  if constexpr (kCluster) ptx::cluster_sync();
}

template <class Config>
__global__ __launch_bounds__(block_threads(kArchitecture), 1) void persistent_recurrence(
    const __grid_constant__ PersistentArguments arguments) {
  using Group = BlockGroup<Config>;
  const Problem problem = specialised<Config>(arguments.problem);
  const Group group(problem, arguments);
  if (Config::kBackward && Config::kAnnounces) ptx::launch_dependents();
  take_roles<true>(
      group, [&] { return group.steps(); },
      [&]<class Sender, class Receiver>(const ThreadCoords<Group>& coords, int steps) {
        if constexpr (Config::kBackward) {
          run_backward_cells<Sender, Receiver>(group, coords, steps);
        } else {
          run_forward_cells<Sender, Receiver>(group, coords, steps);
        }
      });
}

}  // namespace seqops::rnn

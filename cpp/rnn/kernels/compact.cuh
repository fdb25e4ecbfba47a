// The compact kernel, for layers whose weights fit the registers of one block. Every warp does both
// jobs for a few units: it multiplies the whole operand by their weights, and runs their cells. So
// the sums never leave the warp, and a step has one barrier. docs/kernels.md has more.
#pragma once

#include "rnn/kernels/compact_cells.cuh"
#include "rnn/kernels/compact_gemm.cuh"

namespace seqops::rnn {

template <class Config>
struct CompactGroup : BlockGroup<Config> {
  const CompactGemm<Config>& gemm;
};

// Stands in for the exchanges and the GEMM warps. block_exchange.cuh describes the methods.
//
// The operand has two copies, as a warp writes the next while a slower one still reads the last.
template <class Group>
struct CompactExchange {
  static constexpr KernelPlan kPlan = Group::kPlan;
  using Coords = ThreadCoords<Group>;

  __device__ static int copy(int round) { return (round & 1) * kPlan.operand_bytes; }

  class OperandSender {
   public:
    __device__ OperandSender(const Group& group, const Coords& coords, int at)
        : to_(ptx::kept(group.shared + coords.row * kPlan.operand_stride + at)) {}

    __device__ void announce(int) const {}

    // Threads that are not taken write to rows of their own, whose sums nobody uses.
    template <int kCount>
    __device__ void send(float (&values)[kCount], int round, bool) const {
      ptx::store_shared(to_ + copy(round), as_operand<typename Group::Math>(values));
      ptx::bar_sync(0, kPlan.tile_threads);
    }

   private:
    const uint32_t to_;
  };

  struct SumReceiver {
    const Group& group;

    __device__ SumReceiver(const Group& group, const Coords&) : group(group) {}
    __device__ void receive(float* sums, int round) const {
      group.gemm.multiply(sums, copy(round));
    }
  };
};

// The whole block calls this. It takes one tile of rows after another through all steps, by
// `run_cells<OperandSender, SumReceiver>(group, coords)`.
template <class Config, class RunCells>
__device__ __forceinline__ void run_tiles(const Problem& problem, PersistentArguments arguments,
                                          RunCells run_cells) {
  using Group = CompactGroup<Config>;
  using Exchange = CompactExchange<Group>;
  constexpr KernelPlan kPlan = Config::kPlan;
  // Zero weights meet the operand's padding, which must therefore hold no NaN.
  for (int at = 16 * threadIdx.x; at < 2 * kPlan.operand_bytes; at += 16 * kPlan.tile_threads)
    *reinterpret_cast<uint4*>(persistent_shared + at) = {};
  __syncthreads();

  const ThreadCoords<Group> coords(threadIdx.x);
  const uint32_t groups = problem.layers() * arguments.groups_per_layer;
  CompactGemm<Config> gemm;
  int loaded_layer = -1;
#pragma unroll 1
  for (uint32_t first = 0; first + blockIdx.x < groups; first += gridDim.x) {
    arguments.first_group = first;
    const Group group{{problem, arguments}, gemm};
    if (group.layer != loaded_layer) gemm.load_weights(problem, loaded_layer = group.layer);
    run_cells.template operator()<typename Exchange::OperandSender, typename Exchange::SumReceiver>(
        group, coords);
  }
}

template <class Config, int kThreads = Config::kPlan.tile_threads,
          int kBlocks = Config::kPlan.resident_blocks>
__global__ __launch_bounds__(kThreads, kBlocks) void compact_recurrence(
    const __grid_constant__ PersistentArguments arguments) {
  Problem problem = specialised<Config>(arguments.problem);
  // Unknown to the compiler, these would cost each step some instructions and a branch.
  problem.reverse = Config::kReverse;
  __builtin_assume(!Config::kWritesGates || problem.gates_out != nullptr);
  const auto run_cells = [&]<class Sender, class Receiver>(const auto& group, const auto& coords) {
    if constexpr (Config::kBackward) {
      run_compact_backward<Sender, Receiver>(group, coords, group.steps());
    } else {
      run_compact_forward<Sender, Receiver>(group, coords, group.steps());
    }
  };
  run_tiles<Config>(problem, arguments, run_cells);
}

}  // namespace seqops::rnn

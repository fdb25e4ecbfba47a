// What the warps of a resident kernel share: their place in the plan, their buffers, and the way
// that data passes between the product and the cells.
//
// A tile goes round two channels. The operand goes from cell warps to product warps, and the sums
// come back. One channel stays in the block; the other crosses the team (plan.h says which).
// Neither needs a signal that a buffer is free again: nothing can be written for round r + 2 until
// everyone has answered round r + 1, and so has read round r. Two copies are therefore enough.
#pragma once

#include "rnn/plan.h"
#include "rnn/strand.cuh"

namespace seqops::rnn {

struct ResidentArguments {
  Problem problem;
  Plan plan;
  int first_team;  // of this launch
};

// The order of a stack's 16 * stack rows of weights. The lanes with one value of `lane / 4` hold
// 2 * stack of the sums for a batch row, and these are made runs of consecutive units, so that
// they leave as vectors.
struct StackOrder {
  int run;
  __host__ __device__ constexpr StackOrder(int stack, int sum_bytes)
      : run(2 * stack < 16 / sum_bytes ? 2 * stack : 16 / sum_bytes) {}
  __host__ __device__ constexpr int position(int quad, int index) const {
    return (index / run * 8 + quad) * run + index % run;
  }
};

extern __shared__ __align__(128) char resident_shared[];

template <bool kBackward>
struct Team {
  const Problem& problem;
  const Plan& plan;
  int rank, slot, layer, first_row;

  __device__ explicit Team(const ResidentArguments& a) : problem(a.problem), plan(a.plan) {
    rank = blockIdx.x % plan.blocks, slot = blockIdx.x / plan.blocks;
    const int team = a.first_team + slot;
    layer = team / plan.teams_per_layer;
    first_row = team % plan.teams_per_layer * plan.tiles * plan.rows;
  }

  // The longest of the team's rows. All lanes of a warp must call this.
  __device__ int steps() const {
    int longest = 0;
    const int end = min(first_row + plan.tiles * plan.rows, problem.rows);
    for (int row = first_row + threadIdx.x % 32; row < end; row += 32) {
      longest = max(longest, row_length(problem, layer / problem.directions, row));
    }
    return __reduce_max_sync(ptx::kAllLanes, longest);
  }

  // Offsets into shared memory.
  __device__ int operand(int tile, int round) const {
    return kBarrierBytes + tile * plan.tile_bytes + (round & 1) * plan.operand_bytes;
  }
  __device__ int sums(int tile, int round) const {
    const int copy = kBackward && plan.home == Home::kCluster ? round & 1 : 0;
    return kBarrierBytes + tile * plan.tile_bytes + 2 * plan.operand_bytes + copy * plan.sums_bytes;
  }
  __device__ int spilled_weights() const { return kBarrierBytes + plan.tiles * plan.tile_bytes; }

  // Hand-overs inside the block use one named barrier per tile and channel.
  __device__ int parties() const { return 32 * plan.product_warps + plan.tile_threads; }
  __device__ void give_operand(int tile) const { ptx::barrier_arrive(1 + tile, parties()); }
  __device__ void take_operand(int tile) const { ptx::barrier_sync(1 + tile, parties()); }
  __device__ void give_sums(int tile) const { ptx::barrier_arrive(8 + tile, parties()); }
  __device__ void take_sums(int tile) const { ptx::barrier_sync(8 + tile, parties()); }

  // In a cluster, the crossing channel counts its bytes on one barrier per tile and copy.
  __device__ uint32_t byte_barrier(int tile, int round) const {
    return ptx::shared_address(resident_shared) + 16 * tile + 8 * (round & 1);
  }
  __device__ void await_crossing(int tile, int round) const {
    ptx::await_bytes(byte_barrier(tile, round), round >> 1 & 1);
  }

  // In a grid, the crossing channel goes through a mailbox in global memory.
  __device__ char* mailbox(int tile, int round) const {
    const int tiles = gridDim.x / plan.blocks * plan.tiles;
    return problem.workspace + plan.weight_bytes + tiles * kCounterBytes +
           (2 * (slot * plan.tiles + tile) + (round & 1)) * plan.mailbox_bytes;
  }

  // Announces that this block has written its part of the mailbox, waits for all others, and
  // copies `bytes` from it to shared memory. The tile's cell threads all call this. They borrow
  // the barrier of the sums, which the product warps cannot reach until the cells have answered.
  __device__ void collect(int tile, int round, int thread, const char* from, int to,
                          int bytes) const {
    const int barrier = 8 + tile;
    if (!kBackward) ptx::barrier_sync(barrier, plan.tile_threads);
    if (thread == 0) {
      uint32_t* counter = reinterpret_cast<uint32_t*>(problem.workspace + plan.weight_bytes +
                                                      (slot * plan.tiles + tile) * kCounterBytes);
      ptx::increment_releasing(counter);
      const uint32_t target = uint32_t(round + 1) * plan.blocks;
      while (int32_t(ptx::load_acquiring(counter) - target) < 0) {
      }
    }
    ptx::barrier_sync(barrier, plan.tile_threads);
    for (int at = 16 * thread; at < bytes; at += 16 * plan.tile_threads) {
      ptx::copy_async(ptx::shared_address(resident_shared) + to + at, from + at);
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    if (kBackward) ptx::barrier_sync(barrier, plan.tile_threads);
  }
};

}  // namespace seqops::rnn

// What the warps of a persistent kernel share: their place in the plan, their buffers, and the way
// that data passes between the GEMM and the cells.
//
// A tile goes round two channels. The operand goes from cell warps to GEMM warps, and the sums
// come back. One channel stays in the block; the other crosses the block group (plan.h says which).
// Neither needs a signal that a buffer is free again: nothing can be written for round r + 2 until
// everyone has answered round r + 1, and so has read round r. Two copies are therefore enough.
#pragma once

#include "rnn/kernels/units.cuh"
#include "rnn/persistent.h"

namespace seqops::rnn {

extern __shared__ __align__(128) char persistent_shared[];

// Columns 2j and 2j + 1 of a GEMM are rows j and upper_row(j) of the tile. A tile of four rows
// then needs only half the stores, and the two rows' parities put them in different banks.
constexpr int upper_row(int lower) { return 4 + (lower ^ 1); }
constexpr int column_of(int row) { return row < 4 ? 2 * row : 2 * (row - 4 ^ 1) + 1; }

template <bool kBackward_, Scope kScope_>
struct BlockGroup {
  static constexpr bool kBackward = kBackward_;
  static constexpr Scope kScope = kScope_;
  const Problem& problem;
  const Plan& plan;
  int rank, slot, layer, first_row;
  uint32_t shared;  // the address of persistent_shared

  __device__ explicit BlockGroup(const PersistentArguments& a) : problem(a.problem), plan(a.plan) {
    rank = kScope == Scope::kBlock ? 0 : blockIdx.x % plan.blocks, slot = blockIdx.x / plan.blocks;
    shared = ptx::kept(ptx::shared_address(persistent_shared));
    const int group = a.first_group + slot;
    layer = group / plan.groups_per_layer;
    first_row = group % plan.groups_per_layer * plan.tiles * plan.rows;
  }

  // The longest of the block group's rows. All lanes of a warp must call this.
  __device__ int steps() const {
    int longest = 0;
    const int end = min(first_row + plan.tiles * plan.rows, problem.rows);
    for (int row = first_row + threadIdx.x % 32; row < end; row += 32) {
      longest = max(longest, row_length(problem, layer / problem.directions, row));
    }
    return __reduce_max_sync(ptx::kAllLanes, longest);
  }

  // Where byte `at` of a row's h lies in the forward operand. In a mailbox it is in the order of
  // the lanes that read it, so that they ask L2 for whole lines. In shared memory, narrow pieces
  // rotate their rows, so that a chunk's load meets every bank once.
  __device__ int place_in_h(int row, int at) const {
    if constexpr (kScope == Scope::kGrid) {
      return (at / kChunkBytes * kTileRows + column_of(row)) * kChunkBytes + at % kChunkBytes;
    }
    const int piece = at / plan.piece_bytes, turn = 2 * (at % kChunkBytes / plan.piece_bytes);
    return (piece * kTileRows + (row + turn) % kTileRows) * plan.piece_bytes +
           at % plan.piece_bytes;
  }

  // The offset in shared memory of a tile's first copy, and from there to a round's.
  __device__ int operand(int tile) const { return kBarrierBytes + 2 * tile * plan.operand_bytes; }
  __device__ int operand_copy(int round) const {
    return kScope == Scope::kBlock ? 0 : (round & 1) * plan.operand_bytes;
  }
  __device__ int sums(int tile) const {
    return plan.sums_start + (tile << doubles_sums(kScope, kBackward)) * plan.sums_bytes;
  }
  __device__ int sums_copy(int round) const {
    return doubles_sums(kScope, kBackward) ? (round & 1) * plan.sums_bytes : 0;
  }

  // Hand-overs inside the block use one named barrier per tile and channel. A grid also uses that
  // of the crossing channel, to poll only once its own part is on the way. The other blocks' parts
  // come at about the same time, and polling sooner would hold them up.
  __device__ int parties() const { return 32 * plan.gemm_warps + plan.tile_threads; }
  __device__ void give_operand(int tile) const { ptx::bar_arrive(1 + tile, parties()); }
  __device__ void take_operand(int tile) const { ptx::bar_sync(1 + tile, parties()); }
  __device__ void give_sums(int tile) const { ptx::bar_arrive(8 + tile, parties()); }
  __device__ void take_sums(int tile) const { ptx::bar_sync(8 + tile, parties()); }

  // In a cluster, the crossing channel counts its bytes on one barrier per tile and copy.
  __device__ static int barrier_offset(int tile, int round) { return 16 * tile + 8 * (round & 1); }
  __device__ uint32_t byte_barrier(int tile, int round) const {
    return shared + barrier_offset(tile, round);
  }
  __device__ void await_crossing(int tile, int round) const {
    ptx::mbarrier_wait(byte_barrier(tile, round), round >> 1 & 1);
  }

  // In a grid, it goes through a mailbox in global memory.
  __device__ char* mailbox(int tile, int round) const {
    return problem.workspace + plan.weight_bytes +
           uint32_t((2 * (slot * plan.tiles + tile) + (round & 1)) * plan.mailbox_bytes);
  }
};

}  // namespace seqops::rnn

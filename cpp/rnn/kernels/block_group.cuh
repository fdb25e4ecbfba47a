// What the warps of a persistent kernel share: their place in the plan, and their buffers.
//
// A tile goes round two channels. The operand goes from cell warps to GEMM warps, and the sums come
// back. One channel stays in the block, and the other crosses the block group: persistent_plan.h
// says which. An exchange has a sender and a receiver for each channel that it can carry.
//
// No channel needs a signal that a buffer is free again. Nothing can be written for round r + 2
// until everyone has answered round r + 1, and so has read round r. Two copies are therefore
// enough.
#pragma once

#include "rnn/kernels/pair.cuh"
#include "rnn/kernels/persistent_plan.h"

namespace seqops::rnn {

extern __shared__ __align__(128) char persistent_shared[];

// Columns 2j and 2j + 1 of an MMA are rows j and upper_row(j) of the tile. A tile of four rows
// then needs only half the stores, and the two rows' parities put them in different banks.
constexpr int upper_row(int lower) { return 4 + (lower ^ 1); }
constexpr int column_of(int row) { return row < 4 ? 2 * row : 2 * (row - 4 ^ 1) + 1; }

// `Config` is what the launcher writes for one kernel.
template <class Config>
struct BlockGroup : Config {
  using Config::kBackward, Config::kPlan;
  using Element = typename Config::Math::Element;
  static constexpr int kSize = sizeof(Element);
  // From one chunk of a row's operand to the next.
  static constexpr int kChunkStride = kBackward ? kChunkBytes : kTileRows * kChunkBytes;

  const Problem& problem;
  int rank, layer, first_row;
  uint32_t shared;  // the address of persistent_shared
  char* mailboxes;  // the group's own

  __device__ BlockGroup(const Problem& p, const PersistentArguments& arguments) : problem(p) {
    const uint32_t in_launch = blockIdx.x / kPlan.blocks, group = arguments.first_group + in_launch;
    rank = blockIdx.x % kPlan.blocks;
    layer = group / arguments.groups_per_layer;
    first_row = group % arguments.groups_per_layer * kPlan.tiles * kPlan.rows;
    shared = ptx::kept(ptx::shared_address(persistent_shared));
    mailboxes = arguments.mailboxes + in_launch * (2 * kPlan.tiles * kPlan.mailbox_bytes);
  }

  __device__ int steps() const {
    return longest_row(problem, layer, first_row, kPlan.tiles * kPlan.rows);
  }

  // Where byte `at` of a row lies in an operand in shared memory. Forward, narrow runs rotate their
  // rows, so that a chunk's load meets every bank once.
  __device__ static int place_in_operand(uint32_t row, uint32_t at) {
    if constexpr (kBackward) return row * kPlan.operand_stride + at;
    const uint32_t run = at / kPlan.run_bytes, turn = 2 * (at % kChunkBytes / kPlan.run_bytes);
    return (run * kTileRows + (row + turn) % kTileRows) * kPlan.run_bytes + at % kPlan.run_bytes;
  }

  // The offset in shared memory of a tile's first copy, and from there to a round's.
  __device__ static int operand(int tile) { return kBarrierBytes + 2 * tile * kPlan.operand_bytes; }
  __device__ static int operand_copy(int round) {
    return kPlan.scope == Scope::kBlock ? 0 : (round & 1) * kPlan.operand_bytes;
  }
  __device__ static int sums(int tile) {
    return kPlan.sums_start + tile * kPlan.sums_copies * kPlan.sums_bytes;
  }
  __device__ static int sums_copy(int round) {
    return kPlan.sums_copies == 2 ? (round & 1) * kPlan.sums_bytes : 0;
  }

  // Hand-overs inside the block use one named barrier per tile and channel.
  static constexpr int kParties = 32 * kPlan.gemm_warps + kPlan.tile_threads;
  __device__ static void give_operand(int tile) { ptx::bar_arrive(1 + tile, kParties); }
  __device__ static void take_operand(int tile) { ptx::bar_sync(1 + tile, kParties); }
  __device__ static void give_sums(int tile) { ptx::bar_arrive(1 + kMaxTiles + tile, kParties); }
  __device__ static void take_sums(int tile) { ptx::bar_sync(1 + kMaxTiles + tile, kParties); }
};

// A cell thread's place in its tile.
template <class Group>
struct ThreadCoords {
  static constexpr KernelPlan kPlan = Group::kPlan;
  int tile, warp, thread, row, unit;
  bool taken;  // the last warp of a tile may have threads left over

  __device__ explicit ThreadCoords(uint32_t cell_thread) {
    if constexpr (kPlan.scope == Scope::kCompact) {
      follow_mma(cell_thread);
    } else {
      follow_runs(cell_thread);
    }
  }

  __device__ bool leads() const { return taken && thread == 0; }

 private:
  // In the order of what crosses between blocks.
  __device__ void follow_runs(uint32_t cell_thread) {
    constexpr uint32_t kPerRun = kPlan.run_bytes / Group::kSize / kPlan.units_per_thread;
    const uint32_t in_tile = cell_thread % kPlan.tile_threads;
    tile = ptx::uniform(cell_thread / kPlan.tile_threads);
    if (kPlan.tiles == 1) tile = 0;
    warp = in_tile / 32;
    taken = in_tile < kPlan.rows * kPlan.units / kPlan.units_per_thread;
    thread = taken ? in_tile : 0;
    row = thread / kPerRun % kPlan.rows;
    unit = (thread / kPerRun / kPlan.rows * kPerRun + thread % kPerRun) * kPlan.units_per_thread;
  }

  // In the order in which compact_gemm.cuh delivers the sums.
  __device__ void follow_mma(uint32_t in_block) {
    tile = 0, warp = in_block / 32, thread = in_block;
    row = in_block % kCompactRows, unit = in_block / kCompactRows * kPlan.units_per_thread;
    taken = row < kPlan.rows;
  }
};

// The GEMM warps serve the tiles in turn, once in each round.
template <int kTiles>
struct Turn {
  int tile = 0, round = 0, index = 0;

  __device__ Turn next() const {
    const bool last = kTiles == 1 || tile + 1 == kTiles;
    return {last ? 0 : tile + 1, round + last, index + 1};
  }
};

}  // namespace seqops::rnn

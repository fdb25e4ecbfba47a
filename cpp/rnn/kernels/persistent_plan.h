// How the persistent kernel divides its work, its shared memory and its workspace.
#pragma once

#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

// Where a layer's weights live during the sequence. The persistent kernel has the first three.
enum class Scope {
  kBlock,     // in one block
  kCluster,   // in one cluster, whose blocks write into each other's shared memory
  kGrid,      // in any blocks of a cooperative launch, which meet in L2
  kStreamed,  // in global memory, which the streamed kernel reads again at every step
  kWide,      // in the shared memory of the wide kernel's blocks, as far as they fit
  kCompact,   // in the registers of one block of the compact kernel
  kFused,     // in the registers of one block or cluster of the fused kernel
};

constexpr int kCompactRows = 4;  // at most, in a tile of the compact kernel
constexpr int kMaxGemmWarps = 8;
constexpr int kMaxTiles = 7;     // a tile takes two of a block's 16 named barriers
constexpr int kTileRows = 8;     // the N of an MMA
constexpr int kChunkBytes = 64;  // of K, which one load of the operand covers
// A piece is the weights for 16 of M and one chunk: the A operands of two MMAs, in 8 registers.
constexpr int kPieceBytes = 16 * kChunkBytes;
constexpr int kMaxHeldPieces = 16;  // in a warp's registers
constexpr int kBarrierBytes = 128;  // at the start of shared memory
constexpr int kPackingThreads = 256;

// Where setmaxnreg can move registers from the cells to the weights, more cell threads fit a block.
constexpr int cell_threads(Architecture architecture) {
  return architecture.has_setmaxnreg() ? 256 : 128;
}
constexpr int block_threads(Architecture architecture) {
  return 32 * kMaxGemmWarps + cell_threads(architecture);
}

// With fewer than three tiles, a grid's next h is not there a turn ahead.
constexpr bool prefetches_h(int tiles) { return tiles > 2; }

// The part of a plan that is compiled into the kernel. After `scope` it has only ints.
//
// A block group of `blocks` blocks runs `tiles` * `rows` rows of one layer from start to end. Each
// block owns `units` units, and computes sums[M x rows] = weights[M x K] * operand.
//
//              M                  K                  what crosses between blocks
//   forward    own units' gates   all units          the operand, h, goes to all
//   backward   all units          own units' gates   partial sums go to the units' owners
//
// K is cut into `splits` of `chunks` chunks, and M into stacks of `stack` pieces. A GEMM warp has
// one split, and makes `passes` passes over it, each for one stack. One chunk of one pass is a
// slot.
struct KernelPlan {
  Scope scope;
  int blocks, units, tiles, rows;
  int units_per_thread, tile_threads;  // of the cell warps
  int gemm_warps, m, splits, chunks, passes, stack;
  int held_slots;       // a warp's register tile; its other slots lie in shared memory
  int resident_blocks;  // of the compact kernel, on one multiprocessor
  int fetch_depth;      // how many steps' inputs a thread of it loads at once

  // What crosses between blocks is laid out [run][row][run_bytes]. A block's part is then
  // contiguous, and scattered stores into another block would take twice as long.
  int run_bytes;

  // Shared memory holds the barriers, the operands, the sums, and the slots that are not held.
  int operand_stride, operand_bytes;  // of one row (backward), and of one copy
  int sums_stride;                    // of one row (forward), or of one source (backward)
  int sums_bytes, sums_copies;        // for each tile; none if a grid polls its sums into registers
  int sums_start, weights_start;
  int mailbox_bytes;  // of one copy for one tile, in a grid

  constexpr int slots() const { return passes * chunks; }
  constexpr int shared_slots() const { return slots() - held_slots; }
  // A short stack keeps several accumulators for each piece, or each MMA would wait for the last.
  constexpr int ways() const {
    return stack == 1 || (stack == 2 && held_slots <= 4) ? std::min(4 / stack, 2 * chunks) : 1;
  }
};

// How setmaxnreg shares out the registers among a block's four warpgroups, per thread.
struct RegisterSplit {
  static constexpr int kAtLaunch = 128, kIdle = 24;
  int gemm_groups, cell_groups, gemm, cell;

  constexpr explicit RegisterSplit(const KernelPlan& plan)
      : gemm_groups(ceil_div(plan.gemm_warps, 4)),
        cell_groups(ceil_div(plan.tiles * plan.tile_threads, 128)) {
    const int all = 4 * kAtLaunch - (4 - gemm_groups - cell_groups) * kIdle;
    const int gemm_wants = 8 * plan.held_slots * plan.stack + 48;
    cell = std::clamp((all - gemm_groups * gemm_wants) / cell_groups / 8 * 8, 88, 168);
    // ptxas schedules all roles for the larger count, so a needless gap makes the cells spill.
    gemm = std::min((all - cell_groups * cell) / gemm_groups / 8 * 8, std::max(gemm_wants, cell));
  }
};

// The workspace holds the packed weights, then a grid's mailboxes.
struct PersistentArguments {
  Problem problem;
  char* mailboxes;
  int groups_per_layer;
  int first_group;  // of this launch
};

constexpr int kPackedVectors = 2;  // by each thread of pack_weights

struct PackingArguments {
  Problem problem;
  KernelPlan plan;
  int64_t vectors;
};

}  // namespace seqops::rnn

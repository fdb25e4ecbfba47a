// Chooses the kernel for a shape, and how it divides the work. Needs no GPU.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "rnn/problem.h"

namespace seqops::rnn {

// Where a layer's weights live during the sequence.
enum class Home {
  kBlock,     // in one block
  kCluster,   // in one cluster, whose blocks write into each other's shared memory
  kGrid,      // in any blocks of a cooperative launch, which meet in L2
  kStreamed,  // in global memory, read again at every step
};
constexpr std::array<std::string_view, 4> kHomeNames{"block", "cluster", "grid", "streamed"};

constexpr int kResidentThreads = 384;
constexpr int kMaxCluster = 16;
constexpr int kMaxTiles = 7;         // a tile takes two of a block's 16 named barriers
constexpr int kTileRows = 8;         // the width of a tensor-core product
constexpr int kChunkBytes = 64;      // the depth that one load of the operand covers
constexpr int kRegisterChunks = 16;  // 16 x kChunkBytes pieces of weights that a warp's registers hold
constexpr int kChunkWeightBytes = 16 * kChunkBytes;
constexpr int kBarrierBytes = 128;  // at the start of shared memory
constexpr int kCounterBytes = 128;  // per tile, so that each has its own line of L2

struct Device {
  int multiprocessors, shared_bytes;
  // How many clusters of each size run at once. All zero on a card without clusters.
  std::array<int, kMaxCluster + 1> clusters;
  auto operator<=>(const Device&) const = default;
};

// Tests and tuning can fix any of these. Zero or empty leaves the choice free.
struct Overrides {
  std::string home;
  int blocks, tiles, rows, strand, stack, slices, warps;
  auto operator<=>(const Overrides&) const = default;
};

// A team of `blocks` blocks runs `tiles` * `rows` rows of one layer from start to end. Each block
// owns `units` units, and computes sum[extent x rows] = weights[extent x depth] * operand.
//
//              extent             depth              what crosses between blocks
//   forward    own units' gates   all units          the operand, h, goes to all
//   backward   all units          own units' gates   partial sums go to the units' owners
//
// The extent is cut into stacks of `stack` * 16, and the depth into `slices` of `chunks` chunks.
// A pass is one stack over one slice, and the product warps take the passes in turn.
struct Plan {
  Home home;
  int blocks, units, tiles, rows;
  int strand;  // units per cell thread
  int product_warps, tile_threads;
  int extent, stack, slices, chunks, passes;
  int warp_chunks;  // chunk loads per product, for the busiest warp
  int teams_per_layer, teams_at_once;

  // Shared memory holds the barriers, then each tile's operand and sums, then spilled weights.
  int operand_stride, operand_bytes;  // of one row, and of one of the two copies
  int sums_stride, sums_bytes;        // of one row, and of one copy
  int tile_bytes, shared_bytes;

  // The workspace holds the packed weights, then the grid's counters and mailboxes.
  int64_t weight_bytes, mailbox_bytes;  // of all layers, and of one copy for one tile
  int64_t workspace_bytes;

  float cycles;  // the estimate that the choice rests on
};

// Every resident plan that fits.
std::vector<Plan> all_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                            const Overrides& overrides);

// The fastest of them by its estimate, or else the streamed kernel.
Plan choose_plan(const Shape& shape, const Device& device, int64_t workspace_bytes,
                 const Overrides& overrides);

// The workspace for one group of `rows` rows, enough on any card, is
// fixed + per_row * rows + per_capped_row * min(rows, cap).
struct WorkspaceTerms {
  int64_t per_row, per_capped_row, cap, fixed;
};
WorkspaceTerms workspace_terms(int gates, int units, int directions, int element_bytes);

// The streamed kernel cuts a product's depth into at most this many slices.
constexpr int kMaxStreamedSlices = 8;

}  // namespace seqops::rnn

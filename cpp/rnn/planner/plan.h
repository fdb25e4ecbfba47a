// Chooses the kernel for a shape, and how it divides the work. Needs no GPU.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "rnn/problem.h"

namespace seqops::rnn {

// Where a layer's weights live during the sequence.
enum class Scope {
  kBlock,     // in one block
  kCluster,   // in one cluster, whose blocks write into each other's shared memory
  kGrid,      // in any blocks of a cooperative launch, which meet in L2
  kStreamed,  // in global memory, read again at every step
};
constexpr std::array<std::string_view, 4> kScopeNames{"block", "cluster", "grid", "streamed"};

constexpr int kMaxGemmWarps = 8;
constexpr int kMaxCluster = 16;
constexpr int kMaxTiles = 7;     // a tile takes two of a block's 16 named barriers
constexpr int kTileRows = 8;     // the width of an MMA, N
constexpr int kChunkBytes = 64;  // of K, which one load of the operand covers
constexpr int kChunkWeightBytes = 16 * kChunkBytes;
constexpr int kBarrierBytes = 128;  // at the start of shared memory

// What a GEMM warp holds in registers: `passes` x `chunks` x `stack` pieces of weights, of
// kChunkWeightBytes each. Each holding is compiled apart, since a branch costs as much as a
// GEMM. One that `spills` goes on with more chunks and passes from shared memory.
struct Holding {
  int stack, chunks, passes = 1;
  bool spills = false;
  constexpr int slots() const { return chunks * passes; }
  // A short stack keeps several sums for each piece, or each GEMM would wait for the last.
  constexpr int ways() const {
    return stack > 2 || chunks > 4 ? 1 : std::min(4 / stack, 2 * chunks);
  }
};
constexpr Holding kHoldings[] = {
    {1, 1},    {1, 2},    {1, 4},          {2, 1},          {2, 2},          {2, 3},
    {2, 4},    {2, 6},    {2, 8},          {3, 1},          {3, 2},          {3, 3},
    {3, 4},    {4, 1},    {4, 2},          {4, 3},          {4, 4},          {3, 2, 2},
    {4, 1, 2}, {4, 2, 2}, {2, 8, 1, true}, {3, 5, 1, true}, {4, 4, 1, true}, {4, 2, 2, true}};
constexpr int kHoldingCount = std::size(kHoldings);

// A grid's backward sums travel as whole 16-byte packets.
constexpr bool is_compiled(const Holding& holding, Scope scope, bool backward, int element_bytes) {
  return scope != Scope::kGrid || !backward || holding.stack * element_bytes % 8 == 0;
}

// A grid's sums come by way of shared memory, unless a thread has so few units that it has few
// packets, and the registers to wait for them: see mailbox.cuh.
constexpr bool stages_sums(int units_per_thread) { return units_per_thread > 1; }

// With fewer than three tiles, a grid's next h is not there a turn ahead.
constexpr bool prefetches_h(int tiles) { return tiles > 2; }

struct Device {
  int multiprocessors, shared_bytes;
  int cell_threads;  // that a persistent block has beside its GEMM warps
  // How many clusters of each size run at once. All zero on a card without clusters.
  std::array<int, kMaxCluster + 1> clusters;
  auto operator<=>(const Device&) const = default;
};

// Tests can fix any of these. Zero or empty leaves the choice free. `holding` counts from 1.
struct Overrides {
  std::string scope;
  int units_per_thread, holding;
  auto operator<=>(const Overrides&) const = default;
};

// A block group of `blocks` blocks runs `tiles` * `rows` rows of one layer from start to end. Each
// block owns `units` units, and computes sum[M x rows] = weights[M x K] * operand.
//
//              M             K              what crosses between blocks
//   forward    own units' gates   all units          the operand, h, goes to all
//   backward   all units          own units' gates   partial sums go to the units' owners
//
// K is cut into `splits` of `chunks` chunks, and M into stacks of 16-row pieces.
// A GEMM warp has one split, and makes `passes` passes over it, each for one stack.
struct Plan {
  Scope scope;
  int blocks, units, tiles, rows;
  uint32_t per_unit;     // 2^32 / units, rounded up
  int units_per_thread;  // units per cell thread
  int gemm_warps, tile_threads;
  int holding;  // the index of `held`
  Holding held;
  int m, splits, chunks, passes;
  int groups_per_layer, groups_at_once;

  // What crosses between blocks is laid out [piece][row][piece_bytes]. A block's part is then one
  // run, and scattered stores into another block would take twice as long.
  int piece_bytes;

  // Shared memory holds the barriers, the operands, the sums, and the spilled weights.
  int operand_stride, operand_bytes;  // of one row (backward), and of one copy
  int sums_stride;                    // of one row (forward), or of one source (backward)
  int sums_bytes;                     // of one copy
  int sums_start, spilled_start, shared_bytes;

  // The workspace holds the packed weights, then a grid's mailboxes.
  int mailbox_bytes;  // of one copy for one tile
  int64_t weight_bytes, workspace_bytes;

  float cycles;  // the estimate that the choice rests on

  constexpr int spilled_slots() const { return passes * chunks - held.slots(); }
};

// Whether a tile's sums need two copies, because the next may come before the last are read.
constexpr bool doubles_sums(Scope scope, bool backward) {
#ifdef SEQOPS_FOR_RACECHECK
  // The next sums wait for an h computed from the last, but racecheck does not follow
  // `ptx::st_async`.
  if (scope == Scope::kCluster) return true;
#endif
  return scope == Scope::kCluster && backward;
}

// Every persistent plan that fits.
std::vector<Plan> all_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                            const Overrides& overrides);

// The fastest of them and the streamed kernel, by their estimates.
Plan choose_plan(const Shape& shape, const Device& device, int64_t workspace_bytes,
                 const Overrides& overrides);

// How many of the shape's instances one launch can take, if they must share `workspace_bytes`.
int instances_at_once(const Shape& shape, const Device& device, int64_t workspace_bytes,
                      const Overrides& overrides);

// The workspace for one instance, enough on any card, is a sum of `bytes * min(rows, most_rows)`.
// In this form it can be worked out for a symbolic batch size.
struct WorkspaceTerm {
  int64_t bytes, most_rows;
};
std::array<WorkspaceTerm, 4> workspace_terms(int gates, int units, int directions,
                                             int element_bytes, bool backward);

// That sum, for all the shape's instances.
int64_t full_workspace_bytes(const Shape& shape);

}  // namespace seqops::rnn

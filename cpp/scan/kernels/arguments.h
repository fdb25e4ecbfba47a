// The arguments of a generated cell's kernels.
#pragma once

#include "rnn/kernels/persistent_plan.h"
#include "rnn/kernels/wide_plan.h"

namespace seqops::scan {

constexpr int kMostArrays = 48;
constexpr int kElementwiseThreads = 64;

// Here the rows of all instances count as one batch. cell.cuh gives a sequence's layout.
struct Arrays {
  int steps;
  int chunks;  // of time, each with its own state; a persistent kernel has one
  bool reverse;
  int64_t all_rows;
  int64_t first_row;         // of this launch
  const float* constants;    // [rows][heads][count][H]
  const float* first_state;  // [rows][heads][chunks][count][H]
  float* last_state;
  void* sequences[kMostArrays];  // those that are read, then those that are written
};

// How the totals of a row cross between its threads. Neighbouring lanes of a warp first add up a
// run of units, which gives one packet of four floats.
struct TotalsPlan {
  int runs;            // of one row in one block
  int packets, bytes;  // of one row in all blocks, and of one copy for one tile

  constexpr explicit TotalsPlan(const rnn::KernelPlan& plan, int element_bytes)
      : runs(plan.units * element_bytes / plan.run_bytes),
        packets(runs * plan.blocks),
        bytes(plan.rows * packets * kVectorBytes) {}
};

// A block has named barriers to spare for the totals of this many tiles.
constexpr int kMostTilesWithTotals = rnn::kMaxTiles / 2;
constexpr int kTotalsBarrierBytes = 16 * kMostTilesWithTotals;

struct PersistentArguments {
  rnn::PersistentArguments layers;  // each head of each instance is a layer
  Arrays arrays;
  char* totals_mailboxes;
};

struct WideArguments {
  rnn::WideArguments layers;
  Arrays arrays;
  int first_row;  // of each instance, in this launch
};

}  // namespace seqops::scan

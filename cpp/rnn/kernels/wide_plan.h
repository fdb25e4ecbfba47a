// How the wide kernel divides its work, its shared memory and its workspace.
//
// A step is the GEMM sums[rows x N] = operand[rows x K] * weights[N x K]'.
//
//              N                  K                  the operand
//   forward    all units' gates   all units          h
//   backward   all units          all units' gates   the gates' gradients
//
// A block has the weights of one column tile and one split of K. The splits of a column tile share
// out each tile's rows for the cells. All column tiles together are a row group.
//
// A cluster has all splits of a column tile, in one row group or a few. Those share the weights
// that are not held: each block copies a part of a stage to all that need it, by multicast.
#pragma once

#include "device/tile_sizes.h"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

constexpr int kWideRows = 64, kMaxWideColumns = 256;  // the M and the largest N of a wgmma
constexpr int kMaxWideSlots = 16, kMaxAnnouncements = 4;
constexpr int kWideBarrierBytes = 512;

// It has only ints, and is compiled into the kernel.
struct WidePlan {
  int units, columns, column_tiles;  // `columns` is the N of a tile of that many units
  int splits, stages;                // a stage is 128 bytes of K
  int sharers;                       // the row groups of a cluster
  int holds_states;                  // the built-in cells keep all their rows' states in registers
  int sums_copies;                   // one, or one for each GEMM warpgroup
  int held_stages;                   // in shared memory; the others are read again for every turn
  // A row group takes its rows in `turns` turns, each with one tile for each GEMM warpgroup.
  int rows, gemm_groups, turns, row_groups;
  int cell_groups;
  int slots;  // of the ring of stages
  int sum_bytes;

  constexpr int blocks() const { return column_tiles * splits * row_groups; }
  constexpr int cluster() const { return splits * sharers; }
  constexpr int threads() const { return 128 * (1 + gemm_groups + cell_groups); }
  constexpr int turn_rows() const { return gemm_groups * rows; }
  constexpr int all_rows() const { return row_groups * turns * turn_rows(); }
  constexpr int streamed_stages() const { return stages - held_stages; }
  // The held stages are spread evenly among the others, so only some slots need room for weights.
  constexpr int weight_slots() const { return ceil_div(slots * streamed_stages(), stages); }

  // The cells announce their part of the operand for a few turns at a time.
  constexpr int batch_turns() const { return ceil_div(turns, kMaxAnnouncements); }
  constexpr int batches() const { return ceil_div(turns, batch_turns()); }

  // A block's cell threads go through its rows of a tile in passes.
  constexpr int own_rows() const { return rows / splits; }
  constexpr int pass_rows() const { return 128 * cell_groups / (units / kUnitsPerThread); }
  constexpr int passes() const { return ceil_div(own_rows(), pass_rows()); }
  constexpr int visits() const { return turns * gemm_groups * passes(); }

  // Shared memory holds the operand's ring, the weights' ring, the held stages, the sums
  // [copy][split][own row], and the barriers.
  constexpr int operand_bytes() const { return turn_rows() * kLineBytes; }
  constexpr int weight_bytes() const { return columns * kLineBytes; }
  // Two neighbouring rows lie in different banks.
  constexpr int sums_stride() const { return round_up(columns * sum_bytes, 64) | 64; }
  constexpr int weights_start() const { return slots * operand_bytes(); }
  constexpr int held_start() const { return weights_start() + weight_slots() * weight_bytes(); }
  constexpr int sums_start() const { return held_start() + held_stages * weight_bytes(); }
  constexpr int barriers_start() const { return sums_start() + sums_copies * rows * sums_stride(); }
  // A wgmma reads 64 rows, however few the last slot has.
  constexpr int shared_bytes() const {
    return std::max(barriers_start() + kWideBarrierBytes, weights_start() + kWideRows * kLineBytes);
  }

  // For each layer of a launch, the workspace holds a counter for each batch of each row group,
  // then two copies of the operand [stage][row], and then the weights that are not held.
  constexpr int64_t counters_bytes() const { return row_groups * batches() * kCounterBytes; }
  constexpr int64_t copy_bytes() const {
    return int64_t(splits) * stages * all_rows() * kLineBytes;
  }
  constexpr int64_t streamed_bytes() const {
    return int64_t(column_tiles) * splits * streamed_stages() * weight_bytes();
  }
  constexpr int64_t layer_bytes() const {
    return counters_bytes() + 2 * copy_bytes() + streamed_bytes();
  }

  // The registers of each role's threads, which setmaxnreg shares out.
  static constexpr int kHelperRegisters = 40;
  constexpr int launch_registers() const { return 65536 / threads() / 8 * 8; }
  constexpr int gemm_registers() const {
    return columns / 2 + (gemm_groups == 1 && columns <= 128 ? 56 : 32);
  }
  constexpr int cell_registers() const {
    const int left =
        launch_registers() * threads() / 128 - kHelperRegisters - gemm_groups * gemm_registers();
    return std::min(left / cell_groups / 8 * 8, 168);
  }
};

struct WideArguments {
  Problem problem;
  int first_layer, layers;  // of this launch
};

}  // namespace seqops::rnn

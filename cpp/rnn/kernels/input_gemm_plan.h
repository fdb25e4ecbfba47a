// The GEMM for the input side of the gates, x * w_ih, which can run beside a forward pass.
//
// A job makes one tile of the gates. Jobs are numbered in the order that the pass needs them: by
// panel of steps, and within it by rows, direction and columns.
#pragma once

#include "device/tensor_map.h"
#include "device/tile_sizes.h"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

// A tile has so many pairs of a row and a step, and so many columns.
constexpr int kTilePositions = 128, kTileColumns = 256;
constexpr int kStageInputs = kLineBytes / 2;  // the K of a stage, in 16-bit elements

// Shared memory holds a ring of stages, one tile of results, and the barriers.
constexpr int kInputStages = 3, kInputStageBytes = (kTilePositions + kTileColumns) * kLineBytes;
constexpr int kResultStart = kInputStages * kInputStageBytes;
constexpr int kInputBarriersStart = kResultStart + kTilePositions * kTileColumns * 2;
constexpr int kInputSharedBytes = kInputBarriersStart + 256;
// Two warpgroups multiply, one warp loads, and one stores.
constexpr int kInputGemmWarps = 8, kInputThreads = 32 * (kInputGemmWarps + 2);

struct InputSchedule {
  int rows, steps, directions, inputs;
  int width;  // of one direction's gates, at least a tile's
  int panel_steps, chunk_panels;

  constexpr int panel_rows() const { return kTilePositions / panel_steps; }
  constexpr int panels() const { return ceil_div(steps, panel_steps); }
  constexpr int row_tiles() const { return ceil_div(rows, panel_rows()); }
  constexpr int column_tiles() const { return ceil_div(width, kTileColumns); }
  constexpr int stages() const { return ceil_div(inputs, kStageInputs); }
  constexpr int64_t panel_jobs() const {
    return int64_t(row_tiles()) * directions * column_tiles();
  }
  constexpr int64_t jobs() const { return panels() * panel_jobs(); }
};

struct InputArguments {
  TensorMap x, w_ih, gates;  // [B, T, I], [I, D*H*n] and [B, T, D*H*n]
  InputSchedule schedule;
  bool reverse;            // as in Problem
  uint32_t* counters;      // of each chunk's finished jobs
  int first_job, end_job;  // of this launch
};

}  // namespace seqops::rnn

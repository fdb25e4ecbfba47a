// The GEMM for both weights' gradients at once: [x, h_prev]' * [d_gates, d_extra], summed over all
// rows and steps. Each factor is the panels of its two arrays side by side. x and d_extra may be
// absent.
//
// A job multiplies a tile, which is a few panels of each factor, for one split of the rounds. Its
// sums go to the workspace, as [split][layer][left columns][right columns]. A small layer has a
// block for each job. A large one has a queue of jobs, and their splits add to one copy of the
// sums.
#pragma once

#include "device/tensor_map.h"
#include "device/tile_sizes.h"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

// A panel of 16-bit elements is this many columns by as many pairs of a row and a step.
constexpr int kPanelSide = 64, kSquarePanelBytes = kPanelSide * kLineBytes;
constexpr int kMostLeftPanels = 3, kMostRightPanels = 4, kMostProducts = 9;  // of a block
constexpr int kSummingThreads = 128;

struct GradientShape {
  int instances, directions, inputs, units, gates;
  bool has_extra;  // the hidden side of the last gate has a gradient of its own
  bool by_gate;    // d_gates has its columns as [n, H], like the weights, rather than as [H, n]

  constexpr int layers() const { return instances * directions; }
  constexpr int input_panels() const { return ceil_div(inputs, kPanelSide); }
  constexpr int unit_panels() const { return ceil_div(units, kPanelSide); }
  constexpr int gate_panels() const { return ceil_div(units * gates, kPanelSide); }
  constexpr int left_panels() const { return input_panels() + unit_panels(); }
  constexpr int right_panels() const { return gate_panels() + has_extra * unit_panels(); }
  constexpr int width() const { return right_panels() * kPanelSide; }
  constexpr int64_t layer_floats() const { return int64_t(left_panels()) * kPanelSide * width(); }
  constexpr int64_t split_floats() const { return layers() * layer_floats(); }
};

// A job's panels of each factor. A block has a warpgroup for each left one.
struct GradientTile {
  int left, right;

  constexpr int64_t count(const GradientShape& shape) const {
    return int64_t(shape.layers()) * ceil_div(shape.left_panels(), left) *
           ceil_div(shape.right_panels(), right);
  }
  constexpr int stage_bytes() const { return (left + right) * kSquarePanelBytes; }
  constexpr int stages() const { return std::min(224 * 1024 / stage_bytes(), 7); }
  constexpr int shared_bytes() const { return stages() * stage_bytes() + 256; }
};

constexpr int gradient_threads(int left_panels) { return 128 * left_panels + 32; }

// A round takes `panel_steps` steps of some rows. The rounds go through all rows, and then on to
// the steps that the backward pass takes next.
//
// Without a queue, the early splits share the first rounds, and run beside the backward pass on
// multiprocessors that it leaves idle. The others start when it has ended.
struct GradientSchedule {
  int rows, steps, panel_steps;
  int splits, early_splits, early_rounds;
  int chunk_steps;    // as in Progress
  int queued_rounds;  // of each split, one after another, or 0 without a queue

  constexpr bool overlaps() const { return chunk_steps < steps; }
  constexpr int copies() const { return queued_rounds ? 1 : splits; }  // of the sums
  constexpr int late_splits() const { return splits - early_splits; }
  constexpr int panel_rows() const { return kPanelSide / panel_steps; }
  constexpr int row_rounds() const { return ceil_div(rows, panel_rows()); }
  constexpr int rounds() const { return row_rounds() * ceil_div(steps, panel_steps); }
};

struct GradientArguments {
  TensorMap x, h_prev, d_gates, d_extra;  // each [G, B, T, columns of all directions]
  GradientShape shape;
  GradientSchedule schedule;
  Progress progress;
  bool ascends[2];  // the backward pass goes up in time: in the first direction, and in the others
  uint32_t* queue;  // the next job, and then a counter for each tile
  float* partial_sums;
};

// A thread has two neighbouring sums of every eight, and writes four at once. So among 16 columns
// of the partial sums, these places hold the columns 0 1 8 9, 2 3 10 11, and so on.
constexpr int column_at(int place) {
  return place / 16 * 16 + place % 16 / 4 * 2 + place % 4 / 2 * 8 + place % 2;
}

struct SummingArguments {
  GradientShape shape;
  int splits;
  const float* partial_sums;
  void *d_w_ih, *d_w_hh;  // [G, D, I or H, n*H]

  // So many neighbouring threads share the splits of four columns.
  constexpr int ways() const { return splits <= 36 ? 1 : 4; }
  constexpr int layer_blocks(int thread_rows) const {
    return shape.layer_floats() / (4 * thread_rows) * ways() / kSummingThreads;
  }
};

}  // namespace seqops::rnn

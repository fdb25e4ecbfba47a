// How the streamed kernel divides its work and its workspace.
//
// A step is the GEMM sums[rows x N] = operand[rows x K] * weights[N x K]'.
//
//              N                  K                  a tile
//   forward    all units' gates   all units          holds whole units, and runs their cells
//   backward   all units          all units' gates   is one split of K, if tiles are few
#pragma once

#include "device/tile_sizes.h"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

constexpr int kStreamedTile = 128;  // rows, and backward also units
constexpr int kStreamedForwardUnits = 32, kMaxStreamedSplits = 8;

// The filling warps make up a third warpgroup, which gives its registers to the other two.
constexpr int kStreamedThreads = kTileThreads + 128;
// A block that lays out the weights moves a square of this side.
constexpr int kSquare = 32, kSquareThreads = kSquare * kSquare / 4;

constexpr int streamed_columns(int gates, bool backward) {
  return backward ? kStreamedTile : gates * kStreamedForwardUnits;
}

struct StreamedPlan {
  int columns, stages;  // of a tile, and of the whole K
  int row_tiles, column_tiles, splits;
  int64_t tiles;  // of all layers and splits
  int slots, shared_bytes;

  // The workspace holds weights [layer][column tile][stage][column], operands
  // [layer][2][stage][row], counters [layer][row tile][1 + column tile], and backward the sums
  // [layer][split][row][unit].
  int64_t operands_start, counters_start, sums_start, workspace_bytes;

  static constexpr int kMostSlots = 8;

  constexpr StreamedPlan(const Shape& shape, int multiprocessors, int most_shared_bytes) {
    const int size = element_bytes(shape.format), width = shape.gates * shape.units;
    const int64_t layers = shape.layers();
    columns = streamed_columns(shape.gates, shape.backward);
    stages = ceil_div((shape.backward ? width : shape.units) * size, kLineBytes);
    row_tiles = ceil_div(shape.rows, kStreamedTile);
    column_tiles = ceil_div(shape.backward ? shape.units : width, columns);
    tiles = layers * row_tiles * column_tiles;
    // Slices wait for each other, so each needs a block of its own.
    const int most = shape.backward ? std::min(kMaxStreamedSplits, ceil_div(stages, 4)) : 1;
    splits = int(std::clamp<int64_t>(multiprocessors / tiles, 1, most));
    tiles *= splits;

    const int slot_bytes = (kStreamedTile + columns) * kLineBytes + 16;
    slots = std::min(most_shared_bytes / slot_bytes, kMostSlots);
    shared_bytes = slots * slot_bytes;

    operands_start = layers * column_tiles * stages * columns * kLineBytes;
    counters_start = operands_start + layers * 2 * stages * shape.rows * kLineBytes;
    sums_start =
        counters_start + layers * row_tiles * (1 + shape.backward * column_tiles) * kCounterBytes;
    workspace_bytes =
        sums_start + shape.backward * layers * splits * shape.rows * shape.units * size;
  }
};

struct StreamedArguments {
  Problem problem;
  StreamedPlan plan;
};

}  // namespace seqops::rnn

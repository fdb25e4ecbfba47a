// The sizes of the tensor-core depthwise kernels, which toeplitz_tiles.cuh explains.
#pragma once

#include "conv/kernels/arguments.h"

namespace seqops::conv::toeplitz {

constexpr int kThreads = 256, kChannels = 64, kPairs = 4;
// Eight positions and kMostTaps taps span kSteps runs of eight.
constexpr int kSteps = 5, kMostTaps = 8 * kSteps - 7;
// A tile is eight strips, which are the columns or K of an MMA.
constexpr int kStrip = 16, kTile = 8 * kStrip, kWindow = kTile + 8 * (kSteps - 1);

constexpr int kWindowBytes = kWindow * 128, kTileBytes = kTile * 128;

// How far a tile's window starts before it.
constexpr int reach_behind(const Problem& p, bool transposed) {
  return transposed ? (p.taps - 1) * p.dilation - p.padding : p.padding;
}

constexpr int tile_count(int positions, int dilation) {
  return dilation * ceil_div(ceil_div(positions, dilation), kTile);
}

// Shared memory holds a ring of stages, and then one tile on its way out.
constexpr int kPassStages = 3, kPassBytes = kPassStages * kWindowBytes + kTileBytes;
constexpr int kGradientStages = 4, kStageBytes = kWindowBytes + kTileBytes;
constexpr int kGradientBytes = kGradientStages * kStageBytes + kTileBytes;

}  // namespace seqops::conv::toeplitz

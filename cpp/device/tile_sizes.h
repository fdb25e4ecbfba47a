// The sizes of the tiled GEMMs, which their launchers need too.
#pragma once

#include "device/common.h"

namespace seqops {

constexpr int kTileThreads = 256, kTileM = 128;
// Operands come in lines of this many bytes along K.
constexpr int kLineBytes = 128;
// Three stages fit every card, and leave it to other blocks to keep the tensor cores busy.
constexpr int kTileStages = 3;

// The finished tile replaces the stages, as rows of this many floats.
constexpr int tile_stride(int n) { return n + 8; }

constexpr int tile_shared_bytes(int n, int a_lines = kTileStages * kTileM) {
  return std::max((kTileStages * n + a_lines) * kLineBytes, kTileM * tile_stride(n) * 4);
}

}  // namespace seqops

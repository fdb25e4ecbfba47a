// The layout of the streamed and wide kernels' GEMMs. Both factors come as stages of 128 bytes of
// K, which lie in global memory just as wgmma wants them in shared memory. So one bulk copy moves a
// stage.
#pragma once

#include "device/tile_sizes.h"

namespace seqops::rnn {

// A thread ends up with `run` consecutive columns of the result at a time. This gives the column of
// the GEMM that holds a column of the result.
constexpr int gemm_column(int column, int run) {
  const int own = column / (4 * run) * run + column % run, quad_lane = column / run % 4;
  return own / 2 * 8 + 2 * quad_lane + own % 2;
}

// Where byte `at` of a line's K lies, among stages of `lines` lines.
constexpr int64_t place_in_stages(int line, uint32_t at, int lines) {
  return (int64_t(at / kLineBytes) * lines + line) * kLineBytes +
         (at % kLineBytes ^ (line & 7) * 16);
}

}  // namespace seqops::rnn

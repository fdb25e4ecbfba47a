// Dropout over x [G, B, N]. jax_seqops/_dropout/reference.py defines the mask.
#pragma once

#include "device/common.h"

namespace seqops::dropout {

// A thread takes a run of kDraws columns.
constexpr int kDraws = 8, kThreads = 256;

struct Problem {
  Format format;
  int64_t instances, rows, columns;
  const void* x;
  const uint32_t* row_numbers;  // [G, B], in the whole array of which this may be a shard
  const uint32_t* keys;         // [G, 2]
  const uint32_t* thresholds;   // [G]
  const float* scales;          // [G]
  void* y;

  constexpr int64_t runs_per_row() const { return ceil_div(columns, kDraws); }
};

}  // namespace seqops::dropout

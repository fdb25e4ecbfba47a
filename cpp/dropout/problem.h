// Dropout over x [G, B, N]. jax_seqops/_dropout/reference.py defines the mask.
#pragma once

#include "host/launch.h"

namespace seqops::dropout {

struct Problem {
  Format format;
  int64_t instances, rows, columns;
  const void* x;
  const uint32_t* row_numbers;  // [G, B], in the whole array of which this may be a shard
  const uint32_t* keys;         // [G, 2]
  const uint32_t* thresholds;   // [G]
  const float* scales;          // [G]
  void* y;
};

void run(const Problem& problem, cudaStream_t stream);

}  // namespace seqops::dropout

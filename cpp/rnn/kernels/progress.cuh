// How a pass keeps in step with a GEMM that runs beside it: see `Progress`.
#pragma once

#include "device/ptx.cuh"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

// Where the chunk that starts after `done` of `steps` steps ends.
__device__ inline int chunk_end(const Problem& p, int done, int steps) {
  return p.progress.counters ? done + min(p.progress.chunk_steps, steps - done) : steps;
}

// A whole warp calls this once it has stored a chunk. Nobody waits for the last.
__device__ inline void announce_chunk(const Problem& p, int done) {
  ptx::raise_counter_as_warp(p.progress.counters + done / p.progress.chunk_steps - 1);
}

// A whole warp calls `take(index)` for each step. With the chunks' ends outside it, the inner loop
// is the same whether they are announced or not.
template <class Take>
__device__ __forceinline__ void each_step_in_chunks(const Problem& p, int steps, Take take) {
  int done = 0;
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (const int end = chunk_end(p, done, steps); done < end; ++done) take(done);
    if (!p.progress.counters || done == steps) break;
    announce_chunk(p, done);
  }
}

// Waits for a chunk of the gates' input side, and returns how many steps are then there.
__device__ inline int await_inputs(const Problem& p, int chunk) {
  if (!p.progress.counters) return p.steps;
  const int known = (chunk + 1) * p.progress.chunk_steps - p.progress.missing_steps;
  if (known < p.steps) {
    ptx::await_counter(p.progress.counters + chunk, p.progress.announcers);
  } else {
    ptx::await_previous_kernel();
  }
  __syncwarp();
  return known;
}

// A whole warp calls `take(step)` for each step, which may read the next step's inputs. `known`
// comes from waiting for the first chunk.
template <class Take>
__device__ __forceinline__ void each_step_with_inputs(const Problem& p, int steps, int known,
                                                      Take take) {
#pragma unroll 1
  for (int step = 0, chunk = 1;; known = await_inputs(p, chunk++)) {
    const int end = p.progress.counters && known < steps ? known - 1 : steps;
#pragma unroll 1
    for (; step < end; ++step) take(step);
    if (end == steps) break;
  }
  // With short rows, the pass would otherwise end before the GEMM.
  if (p.progress.counters) ptx::await_previous_kernel();
}

}  // namespace seqops::rnn

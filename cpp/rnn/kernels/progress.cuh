// Tells the weights' gradient kernel, which may run beside a backward pass, how far that has come.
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

}  // namespace seqops::rnn

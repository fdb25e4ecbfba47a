// The kernel for a cell whose units exchange nothing. It is bound by memory, and there may be few
// threads, so each keeps the loads of kDepth steps in flight while it works on the kDepth before.
// Where that is still too little for the memory's latency, it also prefetches later steps into L2.
#pragma once

#include "scan/kernels/units.cuh"

namespace seqops::scan {

constexpr int kPrefetchDistance = 32;

template <class Config, int kCount, int kDepth, bool kPrefetches>
__global__ __launch_bounds__(kElementwiseThreads) void elementwise_scan(
    const __grid_constant__ Arrays arrays) {
  using Own = Units<Config, kCount, Config::kStride>;
  constexpr int kVectors = Config::kUnits / kCount, kHeads = Config::kDirections;
  const int chunk = blockIdx.x % arrays.chunks;
  const auto start_of = [&](int64_t k) { return int(k * arrays.steps / arrays.chunks); };
  const int64_t thread = int64_t(blockIdx.x / arrays.chunks) * kElementwiseThreads + threadIdx.x;
  const int64_t row = thread / kVectors / kHeads;
  if (row >= arrays.all_rows) return;
  const Own own(arrays, row, thread / kVectors % kHeads, thread % kVectors * kCount, true, chunk,
                start_of(chunk), start_of(chunk + 1) - start_of(chunk));

  auto step = own.start();
  const auto take = [&](int64_t index, const typename Own::Fetched& in) {
    Own::prepare(step, in);
    Own::template run<0>(step);
    own.template store<0>(step, index);
  };
  typename Own::Fetched now[kDepth], next[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) next[i] = own.fetch(i);
  int first = 0;
#pragma unroll 1
  for (; first <= own.steps - kDepth; first += kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) now[i] = next[i];
    // The last whole batch of loads ends at the last step, and leaves those steps in the cache.
    const int64_t ahead = min(first + kDepth, own.steps - kDepth);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) next[i] = own.fetch_within(ahead + i);
    // The threads that share a sector share out its steps.
    constexpr int kSharers = 16 / kCount;
#pragma unroll
    for (int i = 0; i < kDepth && kPrefetches; i += kSharers)
      own.prefetch(ahead + kPrefetchDistance + i + threadIdx.x % kSharers);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) take(int64_t(first) + i, now[i]);
  }
#pragma unroll 1
  for (; first < own.steps; ++first) take(first, own.fetch(first));
  own.finish(step);
}

}  // namespace seqops::scan

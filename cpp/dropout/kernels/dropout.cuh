// One Philox block decides eight elements, which leaves the kernel bound by memory.
#pragma once

#include "device/math.cuh"
#include "dropout/kernels/arguments.h"

namespace seqops::dropout {

__device__ uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t(counter.x) * 0xD2511F53u, c = uint64_t(counter.z) * 0xCD9E8D57u;
    counter = {uint32_t(c >> 32) ^ counter.y ^ key.x, uint32_t(c),
               uint32_t(a >> 32) ^ counter.w ^ key.y, uint32_t(a)};
    key.x += 0x9E3779B9u, key.y += 0xBB67AE85u;
  }
  return counter;
}

//  Index is 32-bit when that is enough, as 64-bit division
// would cost more than the hash.
template <class Element, class Index>
__global__ __launch_bounds__(kThreads) void drop_elements(const Problem p) {
  const Index runs_per_row = p.runs_per_row();
  const Index index = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index row = index / runs_per_row, run = index % runs_per_row;
  if (row >= p.instances * p.rows) return;
  const Index instance = p.instances == 1 ? 0 : row / Index(p.rows);
  const int64_t column = int64_t(run) * kDraws, at = row * p.columns + column;
  const Element* x = static_cast<const Element*>(p.x) + at;
  Element* y = static_cast<Element*>(p.y) + at;
  const bool whole = (uintptr_t(x) | uintptr_t(y)) % 16 == 0 && column + kDraws <= p.columns;

  float values[kDraws];
  if (whole) {
    load_into(values, x);
  } else {
#pragma unroll
    for (int i = 0; i < kDraws; ++i) values[i] = column + i < p.columns ? float(x[i]) : 0.f;
  }
  const uint4 block = philox({uint32_t(run), 0, p.row_numbers[row], 0},
                             {p.keys[2 * instance], p.keys[2 * instance + 1]});
  const uint32_t words[] = {block.x, block.y, block.z, block.w}, threshold = p.thresholds[instance];
  const float scale = p.scales[instance];
#pragma unroll
  for (int i = 0; i < kDraws; ++i) {
    const uint32_t draw = i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffffu;
    values[i] = draw >= threshold ? values[i] * scale : 0.f;
  }
  if (whole) return store_as(y, values);
#pragma unroll
  for (int i = 0; i < kDraws; ++i) {
    if (column + i < p.columns) y[i] = Element(values[i]);
  }
}

}  // namespace seqops::dropout

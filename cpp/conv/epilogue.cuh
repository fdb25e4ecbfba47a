// What every convolution kernel does with a finished sum: bias, activation, mask and store.
#pragma once

#include "common/math.cuh"
#include "conv/problem.h"

namespace seqops::conv {

template <bool kExact>
__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kRelu) return x < 0.f ? 0.f : x;
  if (activation == Activation::kGelu) return x * normcdff(x);
  return kExact ? x / (1.f + expf(-x)) : x * ptx::reciprocal(1.f + ptx::exp2(x * -1.44269504f));
}

// Stores `sums`, which include the bias, at offset `at`; or zeros, if that lies in the padding.
template <class Element, int kCount>
__device__ inline void finish(const Pass& pass, void* data, int64_t at, bool inside,
                              float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) sum = inside ? sum : 0.f;
  if (pass.activation != Activation::kNone) {
    if (pass.before_activation) store_as(static_cast<Element*>(pass.before_activation) + at, sums);
#pragma unroll
    for (float& sum : sums) sum = activate<sizeof(Element) == 4>(pass.activation, sum);
  }
  store_as(static_cast<Element*>(data) + at, sums);
}

}  // namespace seqops::conv

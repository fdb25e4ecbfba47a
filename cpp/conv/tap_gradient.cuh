// The slow way to a depthwise tap's gradient, for data that is not finite.
//
// The fast kernels also multiply pairs that the tap does not join, with a zero for one factor. If
// the other is infinite or NaN, so that a sum comes out as NaN, they compute that sum again here.
#pragma once

#include "conv/problem.h"

namespace seqops::conv {

// The share of `count` near positions of one row, which lie `step` apart from `first` on.
template <class Element>
__device__ float tap_gradient(const Problem& p, int64_t row, int channel, int tap, int first,
                              int step, int count) {
  const auto read = [&](const Side& side, int position) {
    const int64_t at = (row * side.steps + position) * side.channels + channel;
    return float(static_cast<const Element*>(side.data)[at]);
  };
  const int near_length = p.near.length(row), far_length = p.far.length(row);
  float sum = 0.f;
#pragma unroll 1
  for (int near = first; count > 0 && near < near_length; --count, near += step) {
    const int reach = near + p.padding - tap * p.dilation, far = reach / p.stride;
    if (near < 0 || reach < 0 || far >= far_length) continue;
    if (p.starts && near < p.starts[row * p.far.steps + far]) continue;
    sum = fmaf(read(p.near, near), read(p.far, far), sum);
  }
  return sum;
}

}  // namespace seqops::conv

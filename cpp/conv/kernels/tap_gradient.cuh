// The slow way to a depthwise tap's gradient, for data that is not finite.
//
// The fast kernels also multiply pairs that the tap does not join, with a zero for one factor. If
// the other is infinite or NaN, so that a sum comes out as NaN, they compute that sum again here.
#pragma once

#include "conv/kernels/arguments.h"

namespace seqops::conv {

// The share of `count` input positions of one row, which lie `step` apart from `first` on.
template <class Element>
__device__ float tap_gradient(const Problem& p, int64_t row, int channel, int tap, int first,
                              int step, int count) {
  const auto read = [&](const Side& side, int position) {
    const int64_t at = (row * side.steps + position) * side.channels + channel;
    return float(static_cast<const Element*>(side.data)[at]);
  };
  const int input_length = p.input.length(row), output_length = p.output.length(row);
  float sum = 0.f;
#pragma unroll 1
  for (int input = first; count > 0 && input < input_length; --count, input += step) {
    const int reach = input + p.padding - tap * p.dilation, output = reach / p.stride;
    if (input < 0 || reach < 0 || output >= output_length) continue;
    if (p.starts && input < p.starts[row * p.output.steps + output]) continue;
    sum = fmaf(read(p.input, input), read(p.output, output), sum);
  }
  return sum;
}

}  // namespace seqops::conv

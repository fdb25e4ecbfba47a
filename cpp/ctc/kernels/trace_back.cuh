// Follows the choices that align.cuh recorded, from the last frame to the first.
#pragma once

#include "ctc/kernels/arguments.h"

namespace seqops::ctc {

// A warp per row. In 32 frames a path goes back by at most 31 pairs before its last choice, so one
// round of loads brings all the choices that it can meet.
__global__ __launch_bounds__(32) void trace_back(const __grid_constant__ AlignArguments arguments) {
  const Problem& p = arguments.problem;
  __shared__ uint8_t window[32][32];
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x;
  const int frames = arguments.log_probability[row] > -INFINITY ? p.frames_of(row) : 0;
  int32_t* path = arguments.path + row * p.frames;
  const uint8_t* choices = arguments.choices + row * p.frames * (p.labels + 1);
  int state = path[0];
  __syncwarp();
  for (int t = frames + lane; t < p.frames; t += 32) path[t] = p.blank;
  for (int last = frames - 1; last >= 0; last -= 32) {
    const int top = state / 2;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      window[i][lane] =
          i <= last && lane <= top ? choices[int64_t(last - i) * (p.labels + 1) + top - lane] : 0;
    }
    __syncwarp();
    int own = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i == lane) own = state;
      const int choice = window[i][top - state / 2];
      state = max(state - (state & 1 ? choice >> 1 : choice & 1), 0);
    }
    if (lane <= last) path[last - lane] = own & 1 ? p.label(row, own / 2) : p.blank;
    __syncwarp();
  }
}

}  // namespace seqops::ctc

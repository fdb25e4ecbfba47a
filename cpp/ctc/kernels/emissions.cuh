// The first pass, a warp per frame: the softmax's normaliser, and the log-probabilities of the
// row's labels and blank. The log-softmax itself is never stored.
#pragma once

#include "ctc/kernels/arguments.h"
#include "ctc/kernels/scaled.cuh"
#include "device/math.cuh"

namespace seqops::ctc {

constexpr int kLoadsInFlight = 4;

// A frame of nothing but -inf gets {0, 0}, which leaves all its classes impossible.
template <class Element, int kWidth>
__device__ float2 normaliser(const Element* logits, int classes) {
  float largest = -FLT_MAX, sum = 0.f;
  for (int first = threadIdx.x % 32 * kWidth; first < classes;
       first += 32 * kWidth * kLoadsInFlight) {
    float x[kLoadsInFlight][kWidth];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + 32 * kWidth * load;
#pragma unroll
      for (float& value : x[load]) value = -INFINITY;
      if (at < classes) load_into(x[load], logits + at);
    }
    const float old = largest;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWidth; ++i)
      largest = fmaxf(largest, x[i / kWidth][i % kWidth]);
    sum *= ptx::exp2((old - largest) * kLog2E);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWidth; ++i)
      sum += ptx::exp2((x[i / kWidth][i % kWidth] - largest) * kLog2E);
  }
  const float own = largest;
  for (int mask = 16; mask; mask /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, mask));
  sum = ptx::sum_over_warp(sum * ptx::exp2((own - largest) * kLog2E));
  return sum == 0.f ? float2{} : float2{largest, logf(sum)};
}

template <class Element, int kWidth>
__global__ __launch_bounds__(32 * kWarps) void frame_emissions(const Problem p) {
  const int blocks_per_row = ceil_div(p.frames, kWarps), lane = threadIdx.x % 32;
  const int64_t row = blockIdx.x / blocks_per_row;
  const int t = blockIdx.x % blocks_per_row * kWarps + threadIdx.x / 32;
  if (t >= p.frames_of(row)) return;
  const int64_t frame = row * p.frames + t;
  const Element* logits = static_cast<const Element*>(p.logits) + frame * p.classes;
  const float2 shift = p.apply_softmax ? normaliser<Element, kWidth>(logits, p.classes) : float2{};
  if (lane == 0 && p.normalisers) p.normalisers[frame] = shift;

  float* emissions = p.emissions + frame * (p.labels + 1);
  const auto emission = [&](int label) { return float(logits[label]) - shift.x - shift.y; };
  const int labels = p.labels_of(row);
#pragma unroll 4
  for (int j = lane; j < labels; j += 32) emissions[j] = emission(p.label(row, j));
  if (lane == 0) emissions[p.labels] = emission(p.blank);
}

}  // namespace seqops::ctc

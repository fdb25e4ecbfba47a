// The third pass, a warp per frame and span of classes: the softmax minus each class's posterior.
//
// A class can stand at many places in the labels. Their posteriors are added in fixed point, where
// the order of atomic additions cannot change the result. The blank gets what the labels leave
// of 1.
#pragma once

#include "ctc/kernels/arguments.h"
#include "ctc/kernels/scaled.cuh"
#include "device/math.cuh"

namespace seqops::ctc {

constexpr int kLoadsInFlight = 4;
constexpr uint32_t kOne = 1u << 30;

// Fills `posterior` for the `count` classes from `first`.
__device__ void add_posteriors(const Problem& p, const Tables& tables, int64_t row, int64_t frame,
                               Scaled total, int first, int count, uint32_t* posterior) {
  const int lane = threadIdx.x % 32, labels = p.labels_of(row);
  for (int i = 4 * lane; i < count; i += 128) *reinterpret_cast<uint4*>(posterior + i) = {};
  __syncwarp();
  const bool has_blank = unsigned(p.blank - first) < count;
  const float scale = kOne / total.mantissa;
  uint32_t of_labels = 0;
  const auto add_labels = [&](bool needs_all) {
#pragma unroll 2
    for (int j = lane; j < labels; j += 32) {
      const unsigned place = p.label(row, j) - first;
      if (!needs_all && place >= count) continue;
      const int64_t at = frame * p.labels + j;
      const Scaled through = Scaled::load(tables.alpha[at]) * Scaled::load(tables.beta[at]);
      const float share = through.mantissa * ptx::exp2(through.exponent - total.exponent) * scale;
      const uint32_t fixed = __float2uint_rn(fminf(share, kOne));
      if (place < count && fixed) atomicAdd(posterior + place, fixed);
      of_labels += fixed;
    }
  };
  // In a loop of its own, the blank's span loads the tables without waiting for the labels.
  has_blank ? add_labels(true) : add_labels(false);
  of_labels = __reduce_add_sync(ptx::kAllLanes, of_labels);
  if (has_blank && lane == 0) atomicAdd(posterior + p.blank - first, kOne - min(of_labels, kOne));
  __syncwarp();
}

template <class Element, int kWidth>
__global__ __launch_bounds__(32 * kWarps) void frame_gradient(
    const __grid_constant__ GradientArguments arguments) {
  const Problem& p = arguments.problem;
  const Tables& tables = arguments.tables;
  __shared__ __align__(16) uint32_t posteriors[kWarps][kSpan];
  const int spans = ceil_div(p.classes, kSpan), blocks_per_row = ceil_div(p.frames, kWarps);
  // Last frames first: those are what the first pass left in L2.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int first = block % spans * kSpan, count = min(kSpan, p.classes - first);
  const int64_t row = block / spans / blocks_per_row;
  const int t = block / spans % blocks_per_row * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (t >= p.frames) return;
  const int64_t frame = row * p.frames + t;
  const Element* logits = static_cast<const Element*>(p.logits) + frame * p.classes + first;
  Element* gradient = static_cast<Element*>(arguments.gradient) + frame * p.classes + first;

  const Scaled total = Scaled::load(tables.total[row]);
  if (t >= p.frames_of(row) || total.is_zero()) {
    const float zeros[kWidth] = {};
    for (int at = lane * kWidth; at < count; at += 32 * kWidth) store_as(gradient + at, zeros);
    return;
  }
  uint32_t* posterior = posteriors[threadIdx.x / 32];
  add_posteriors(p, tables, row, frame, total, first, count, posterior);
  const float weight = isnan(total.mantissa) ? NAN : arguments.loss_gradient[row];
  const float2 shift = p.normalisers[frame];
  for (int start = lane * kWidth; start < count; start += 32 * kWidth * kLoadsInFlight) {
    float x[kLoadsInFlight][kWidth] = {};
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = start + 32 * kWidth * load;
      if (at < count && p.apply_softmax) load_into(x[load], logits + at);
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = start + 32 * kWidth * load;
      if (at >= count) break;
      const auto fixed = Pack<float, kWidth>::load(posterior + at);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float softmax =
            p.apply_softmax ? ptx::exp2((x[load][i] - shift.x - shift.y) * kLog2E) : 0.f;
        x[load][i] = weight * fmaf(float(fixed.words[i]), -1.f / kOne, softmax);
      }
      store_as(gradient + at, x[load]);
    }
  }
}

}  // namespace seqops::ctc

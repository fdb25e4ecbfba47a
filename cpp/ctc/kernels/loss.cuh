// The second pass: the probability of all paths. For a gradient, a second block walks each row
// backwards at the same time, and both record their label states.
#pragma once

#include "ctc/kernels/lattice.cuh"
#include "ctc/kernels/scaled.cuh"

namespace seqops::ctc {

struct PathSum {
  using Value = Scaled;
  __device__ static Value zero() { return Scaled::zero(); }
  __device__ static Value one() { return Scaled::one(); }
  __device__ static Value tidy(Value value) { return value.normalised(); }

  const Problem& p;
  const Tables& tables;
  float* loss;
  bool backwards;
  bool records;
  float2* record;
  int stride;

  __device__ void begin(int64_t row, int first_frame, int direction, int, int own, bool has_label) {
    records = tables.alpha && has_label;
    record =
        (backwards ? tables.beta : tables.alpha) + (row * p.frames + first_frame) * p.labels + own;
    stride = direction * p.labels;
  }

  __device__ void step(Value& blank, Value& label, Value before, bool may_skip,
                       float blank_emission, float label_emission) {
    // Only one sum waits for the neighbour's `before`.
    const Value into_label = (label + blank) + (may_skip ? before : zero());
    blank = (blank + before) * Scaled::from_log(blank_emission);
    label = into_label * Scaled::from_log(label_emission);
    if (records) *record = (backwards ? into_label : label).pair();
    record += stride;
  }

  __device__ void finish(int64_t row, Value blank, Value label) const {
    if (backwards) return;
    const Scaled total = (blank + label).normalised();
    const float cost = 0.f - total.log();
    loss[row] = p.apply_softmax && cost < 0.f ? 0.f : cost;
    if (tables.total) tables.total[row] = total.pair();
  }
};

template <bool kStrips>
__global__ __launch_bounds__(kStripPairs) void sum_lattice(
    const __grid_constant__ LossArguments arguments) {
  const auto& [p, tables, loss] = arguments;
  walk_lattice<kStrips>(p, blockIdx.x, blockIdx.y, PathSum{p, tables, loss, blockIdx.y == 1});
}

}  // namespace seqops::ctc

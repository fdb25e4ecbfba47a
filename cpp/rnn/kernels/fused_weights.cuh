// The kernel that lays out the weights for the fused kernel.
#pragma once

#include "device/math.cuh"
#include "rnn/kernels/cells.cuh"
#include "rnn/kernels/fused_plan.h"
#include "rnn/kernels/persistent_plan.h"

namespace seqops::rnn {

// A row of a block's matrices. Of a warpgroup, threads 4 * quad to 4 * quad + 3 get two sums from
// each matrix, which `sum` counts through.
struct MatrixRow {
  int rank, group, quad, sum;
};

// Where an element lies in a layer's weights of `sources` rows, or -1 if it is padding.
template <class Config>
__device__ inline int place_in_weights(MatrixRow row, int k, int sources) {
  constexpr FusedPlan kPlan = Config::kPlan;
  constexpr int kUnits = kPlan.units_per_thread(), kOwn = kPlan.own_units();
  const int own_unit = (32 * row.group + row.quad) * kUnits + row.sum % kUnits;
  const int other = row.sum / kUnits;
  int source = k, unit = own_unit, gate = other;
  if constexpr (kPlan.backward) {
    // A thread's further sums are for its place in the next blocks of the cluster.
    source = other < kPlan.blocks ? (row.rank + other) % kPlan.blocks * kOwn + own_unit : sources;
    // A split gate's hidden side follows all the input sides.
    const int beyond = k - kOwn * kPlan.gates;
    unit = beyond < 0 ? k / kPlan.gates : beyond;
    gate = beyond < 0 ? k % kPlan.gates : kPlan.gates - 1;
    if (kPlan.has_split_gate() && beyond < 0 && gate == kPlan.gates - 1) source = sources;
  }
  unit += row.rank * kOwn;
  const bool real = gate < kPlan.gates && unit < kPlan.units && source < sources;
  return real ? (source * kPlan.gates + gate) * kPlan.units + unit : -1;
}

// A thread writes 16 bytes: of w_hh an A operand in registers, and of w_ih a part of a line.
template <class Config>
__global__ void pack_fused_weights(const __grid_constant__ Problem p) {
  using Math = typename Config::Math;
  using Element = typename Math::Element;
  constexpr FusedPlan kPlan = Config::kPlan;
  constexpr int kPerWord = 4 / sizeof(Element), kHeld = kPlan.held_bytes() / kVectorBytes;
  constexpr int kVectors = kPlan.weight_bytes() / kVectorBytes;
  const int64_t index = int64_t(blockIdx.x) * kPackingThreads + threadIdx.x;
  const int layer = index / kVectors / kPlan.blocks, vector = index % kVectors;
  if (layer >= p.layers()) return;
  const bool of_input = kPlan.inputs > 0 && vector >= kHeld;
  const int sources = of_input ? kPlan.inputs : kPlan.units;
  const Element* weights = static_cast<const Element*>(of_input ? p.input_weights : p.weights) +
                           int64_t(layer) * sources * kPlan.gates * kPlan.units;

  Digits digits{uint32_t(vector - of_input * kHeld)};
  MatrixRow first{int(index / kVectors % kPlan.blocks)};
  int first_word;
  if (of_input) {
    const int chunk = digits.take(8), line = digits.take(kMatrixRows);
    first_word = (digits.take(max(kPlan.panels(kXSequence), 1)) * 8 + (chunk ^ line % 8)) * 4;
    first.quad = line / 16 * 8 + line % 8,
    first.sum = 2 * digits.take(kPlan.matrices()) + line / 8 % 2;
    first.group = digits.rest;
  } else {
    first_word = digits.take(4), first.quad = digits.take(32),
    first.group = digits.take(kPlan.groups);
    first.sum = 2 * digits.take(kPlan.matrices());
    first_word += digits.rest * kWgmmaBytes / 4;
  }
  float values[4 * kPerWord];
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    const int word = i / kPerWord;
    const int k = (first_word + (of_input ? word : word / 2 * 4)) * kPerWord + i % kPerWord;
    MatrixRow row = first;
    row.sum += !of_input * word % 2;
    const int place = place_in_weights<Config>(row, k, sources);
    // Always loading keeps all the loads in flight at once.
    const float weight = float(weights[max(place, 0)]);
    values[i] = place < 0 ? 0.f : weight;
  }
  auto packed = as_operand<Math>(values);
  // The gates' gradients are also a result, so the weights make up for their truncation to TF32.
#pragma unroll
  for (uint32_t& word : packed.words) word = kPlan.backward ? Math::prepare(word) : word;
  packed.store(p.workspace + index * kVectorBytes);
}

}  // namespace seqops::rnn

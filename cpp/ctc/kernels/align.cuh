// Viterbi alignment: a walk that records where each state came from, for trace_back.cuh. State 2j
// is pair j's blank and 2j + 1 its label. On a tie the later state wins.
#pragma once

#include "ctc/kernels/lattice.cuh"

namespace seqops::ctc {

// A pair's choice holds how many states back its blank (bit 0) and its label (bits 1-2) came from.
struct BestPath {
  using Value = float;
  __device__ static Value zero() { return -INFINITY; }
  __device__ static Value one() { return 0.f; }
  __device__ static Value tidy(Value value) { return value; }

  const Problem& p;
  uint8_t* choices;
  int32_t* path;
  float* log_probability;
  bool records;
  uint8_t* record;

  // NaN wins, so that it reaches the result.
  __device__ static bool beats(float a, float b) { return a > b || isnan(a); }

  __device__ void begin(int64_t row, int, int, int j, int, bool) {
    records = j <= p.labels, record = choices + row * p.frames * (p.labels + 1) + j;
  }

  __device__ void step(Value& blank, Value& label, Value before, bool may_skip,
                       float blank_emission, float label_emission) {
    int back = 0;
    if (beats(blank, label)) label = blank, back = 1;
    if (may_skip && beats(before, label)) label = before, back = 2;
    const bool left_label = beats(before, blank);
    blank = (left_label ? before : blank) + blank_emission;
    label += label_emission;
    if (records) *record = left_label | back << 1;
    record += p.labels + 1;
  }

  // Leaves the last state at the start of the row's path, for the trace to pick up.
  __device__ void finish(int64_t row, Value blank, Value label) const {
    const bool on_label = beats(label, blank);
    log_probability[row] = on_label ? label : blank;
    path[row * p.frames] = 2 * p.labels_of(row) - on_label;
  }
};

template <bool kStrips>
__global__ __launch_bounds__(kStripPairs) void best_lattice(
    const __grid_constant__ AlignArguments arguments) {
  const auto& [p, choices, path, log_probability] = arguments;
  walk_lattice<kStrips>(p, blockIdx.x, false, BestPath{p, choices, path, log_probability});
}

}  // namespace seqops::ctc

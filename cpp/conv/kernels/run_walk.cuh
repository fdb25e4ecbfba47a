// How the depthwise kernels go through data that is channels first. A warp keeps one channel, and
// takes its split of that channel's rows in runs of positions.
#pragma once

#include "conv/kernels/sequence.cuh"

namespace seqops::conv {

// kLanes neighbouring lanes share a run of kRun positions.
template <class Element, int kRun, int kLanes = 1>
class RunWalk {
  static constexpr int kPerTurn = 32 / kLanes;

 public:
  struct Run {
    Sequence<Element> input, output;
    int start;  // from the vector in which the row begins
  };

  __device__ RunWalk(const Problem& p, const Runs& runs) : p_(p), runs_(runs) {
    Digits digits{blockIdx.x * kChannelWarps + threadIdx.x / 32};
    channel = digits.take(p.input.channels), split = digits.take(runs.splits);
    instance = digits.rest;
  }

  // The whole warp calls `take(run, is_real)` in each turn. A run beyond the last has empty rows.
  // Later runs are brought into L2: their input side, and if kBothSides their output side.
  template <bool kBothSides, class Take>
  __device__ __forceinline__ void each(Take take) const {
    const uint32_t begin = split * runs_.per_split, per_row = runs_.per_row;
    const uint32_t end = min(begin + runs_.per_split, p_.rows * per_row);
    Run run{.start = int(per_row) * kRun};
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kPerTurn) {
      const uint32_t index = first + threadIdx.x % 32 / kLanes;
      if (index >= end) {
        run = {};
      } else if (run.start >= per_row * kRun) {
        const int64_t row = int64_t(instance) * p_.rows + index / per_row;
        run.input = Sequence<Element>(p_.input, row, channel);
        run.output = Sequence<Element>(p_.output, row, channel);
        run.start = index % per_row * kRun;
      }
      if (index + runs_.rows_ahead * per_row < end) {
        const int later =
            run.start + runs_.runs_ahead * kRun + threadIdx.x % kLanes * (kRun / kLanes);
        run.input.prefetch(p_.input, runs_.rows_ahead, later);
        if (kBothSides) run.output.prefetch(p_.output, runs_.rows_ahead, later);
      }
      take(run, index < end);
      run.start += kPerTurn * kRun;
    }
  }

  // The warp's partial sum for a tap, or for the bias, which comes after the last.
  __device__ float& sum_for(const WeightSums& sums, int tap) const {
    const int64_t part = int64_t(instance) * sums.splits + split;
    return sums.data[(part * (p_.taps + 1) + tap) * p_.input.channels + channel];
  }

  int channel, split, instance;

 private:
  const Problem& p_;
  const Runs& runs_;
};

}  // namespace seqops::conv

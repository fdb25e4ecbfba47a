// The compact kernel's loops over the steps. They resemble those of cell_warps.cuh, but one loop
// for both made the persistent kernel up to a tenth slower.
#pragma once

#include "rnn/kernels/cell_warps.cuh"

namespace seqops::rnn {

// Keeps a pointer for each array, and stores without a branch. That takes registers, but lets the
// compiler schedule the stores among the warp's MMAs.
struct CompactIndexer : Indexer {
  using Indexer::Indexer;

  template <class Element, int kCount = 1>
  __device__ Element* at(const Problem& p, const void* array, int step) const {
    Element* start = static_cast<Element*>(const_cast<void*>(array)) + origin_ * kCount;
    const int t = p.reverse || p.directions > 1 ? time(step) : step;
    return ptx::base_pointer(start) + int64_t(t) * (p.directions * p.units * kCount);
  }

  template <class Element>
  __device__ static void store(bool wanted, Element* to, const auto& values) {
    ptx::store_global_if(wanted, to, packed<Element>(values));
  }
};

// Calls `take(round, fetch(round), fetch_ahead)` for each round. `take` calls `fetch_ahead()` once,
// where loads suit it best. `fetch` must accept rounds beyond the last. The inputs of kDepth rounds
// load at once, for steps that are shorter than a load from L2.
template <int kDepth, class Fetch, class Take>
__device__ __forceinline__ void each_round(int rounds, Fetch fetch, Take take) {
  decltype(fetch(0)) now[kDepth], next[kDepth];
  const auto fetch_from = [&](int round) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) next[i] = fetch(round + i);
  };
  fetch_from(0);
  int first = 0;
#pragma unroll 1
  for (; first <= rounds - kDepth; first += kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) now[i] = next[i];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      take(first + i, now[i], [&] {
        if (i == 0) fetch_from(first + kDepth);
      });
    }
  }
#pragma unroll 1
  for (; kDepth > 1 && first < rounds; ++first) take(first, fetch(first), [] {});
}

template <class OperandSender, class SumReceiver, class Group>
__device__ __forceinline__ void run_compact_forward(const Group& group,
                                                    const ThreadCoords<Group>& coords, int steps) {
  constexpr int kUnits = Group::kPlan.units_per_thread;
  const Problem& p = group.problem;
  auto own = units_of<ForwardUnits, CompactIndexer>(group, coords);
  const OperandSender sender(group, coords, coords.unit * Group::kSize);
  const SumReceiver receiver(group, coords);
  const auto send_h = [&](int round) {
    float h[kUnits];
    own.read_h(h);
    sender.send(h, round, true);
  };
  const int last = max(steps - 1, 0);
  const auto fetch = [&](int step) { return own.fetch(p, min(step, last)); };
  const auto take = [&](int step, const auto& in, auto fetch_ahead) {
    fetch_ahead();
    own.prefetch(p, min(step + kPrefetchSteps, last));
    float hidden_sides[kUnits * Group::Cell::kGates];
    receiver.receive(hidden_sides, step);
    const auto out = own.advance(p, step, in, hidden_sides);
    send_h(step + 1);
    own.store(p, step, out);
  };

  own.start(p);
#pragma unroll 1
  for (int step = 1; step < min(kPrefetchSteps, steps); ++step) own.prefetch(p, step);
  send_h(0);
  each_round<Group::kPlan.fetch_depth>(steps, fetch, take);
  own.finish(p);
#pragma unroll 1
  for (int step = steps; step < p.steps; ++step) own.pad(p, step);
}

template <class OperandSender, class SumReceiver, class Group>
__device__ __forceinline__ void run_compact_backward(const Group& group,
                                                     const ThreadCoords<Group>& coords, int steps) {
  constexpr int kUnits = Group::kPlan.units_per_thread, kGates = Group::Cell::kGates;
  const Problem& p = group.problem;
  auto own = units_of<BackwardUnits, CompactIndexer>(group, coords);
  const OperandSender sender(group, coords, coords.unit * kGates * Group::kSize);
  const SumReceiver receiver(group, coords);
  const auto backward_step = [&](int round, const auto& ready) {
    const auto out = own.backward_step(p, steps - 1 - round, ready);
    float sides[kUnits * kGates];
#pragma unroll
    for (int i = 0; i < kUnits * kGates; ++i) sides[i] = out.hidden_side(i / kGates, i % kGates);
    sender.send(sides, round, true);
    return out;
  };
  const auto fetch = [&](int round) { return own.fetch(p, max(steps - 2 - round, 0)); };

  own.start(p);
  const auto last = fetch(-1);
#pragma unroll 1
  for (int step = max(steps - kPrefetchSteps, 0); step < steps - 2; ++step) own.prefetch(p, step);
  auto out = backward_step(0, own.prepare(p, last));
  each_round<Group::kPlan.fetch_depth>(steps, fetch, [&](int round, auto in, auto fetch_ahead) {
    const int step = steps - 1 - round;
    fetch_ahead();
    own.store(p, step, out);
    const auto ready = own.prepare(p, in);
    own.prefetch(p, max(step - kPrefetchSteps, 0));
    float d_h[kUnits];
    receiver.receive(d_h, round);
    own.absorb(d_h);
    out = backward_step(round + 1, ready);
  });
  own.finish(p);
  own.store_bias_gradient(p);
#pragma unroll 1
  for (int step = steps; step < p.steps; ++step) own.pad(p, step);
}

}  // namespace seqops::rnn

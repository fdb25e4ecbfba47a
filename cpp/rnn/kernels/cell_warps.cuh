// The cell warps of a persistent kernel. Each belongs to one tile and holds its state. Once a warp
// has passed on the next operand, it does its global traffic while the GEMM runs.
#pragma once

#include "rnn/kernels/block_group.cuh"
#include "rnn/kernels/progress.cuh"

namespace seqops::rnn {

// A load from L2 fits within a step, but one from DRAM does not.
constexpr int kPrefetchSteps = 8;

template <template <class, class, int, class> class Units, class Index = Indexer, class Group>
__device__ auto units_of(const Group& group, const ThreadCoords<Group>& coords) {
  constexpr KernelPlan kPlan = Group::kPlan;
  return Units<typename Group::Math, typename Group::Cell, kPlan.units_per_thread, Index>(
      group.problem, group.layer, group.first_row + coords.tile * kPlan.rows + coords.row,
      group.rank * kPlan.units + coords.unit, coords.taken);
}

template <class OperandSender, class SumReceiver, class Group>
__device__ __forceinline__ void run_forward_cells(const Group& group,
                                                  const ThreadCoords<Group>& coords, int steps) {
  constexpr int kUnits = Group::kPlan.units_per_thread;
  const Problem& p = group.problem;
  auto own = units_of<ForwardUnits>(group, coords);
  OperandSender sender(group, coords,
                       (group.rank * Group::kPlan.units + coords.unit) * Group::kSize);
  const SumReceiver receiver(group, coords);
  const auto send_h = [&](int round) {
    float h[kUnits];
    own.read_h(h);
    sender.send(h, round, round < steps);
  };

  own.start(p);
  const int known_steps = await_inputs(p, 0);
  auto next = own.fetch(p, 0);
#pragma unroll 1
  for (int step = 1; step < min(kPrefetchSteps, steps); ++step) own.prefetch(p, step);
  if (steps > 0) sender.announce(0);
  send_h(0);
  each_step_with_inputs(p, steps, known_steps, [&](int step) {
    const auto in = next;
    next = own.fetch(p, min(step + 1, steps - 1));
    own.prefetch(p, min(step + kPrefetchSteps, steps - 1));
    if (step + 1 < steps) sender.announce(step + 1);

    float hidden_sides[kUnits * Group::Cell::kGates];
    receiver.receive(hidden_sides, step);
    const auto out = own.advance(p, step, in, hidden_sides);
    send_h(step + 1);
    own.store(p, step, out);
  });
  own.finish(p);
#pragma unroll 1
  for (int step = steps; step < p.steps; ++step) own.pad(p, step);
}

template <class OperandSender, class SumReceiver, class Group>
__device__ __forceinline__ void run_backward_cells(const Group& group,
                                                   const ThreadCoords<Group>& coords, int steps) {
  constexpr int kUnits = Group::kPlan.units_per_thread, kGates = Group::Cell::kGates;
  // These steps are long enough to wait for a load, and have no registers to spare.
  constexpr bool kFetchesLate = kUnits == 4;
  // A cluster's receiver also waits for any loads in flight, so they start as early as they can.
  constexpr bool kFetchesFirst = !kFetchesLate && Group::kPlan.scope == Scope::kCluster;
  const Problem& p = group.problem;
  auto own = units_of<BackwardUnits>(group, coords);
  OperandSender sender(group, coords, coords.unit * kGates * Group::kSize);
  const SumReceiver receiver(group, coords);
  const auto backward_step = [&](int round, const auto& ready) {
    const auto out = own.backward_step(p, steps - 1 - round, ready);
    float sides[kUnits * kGates];
#pragma unroll
    for (int i = 0; i < kUnits * kGates; ++i) sides[i] = out.hidden_side(i / kGates, i % kGates);
    sender.send(sides, round, round < steps);
    return out;
  };

  own.start(p);
  const auto last = own.fetch(p, max(steps - 1, 0));
  auto next = own.fetch(p, max(steps - 2, 0));
#pragma unroll 1
  for (int step = max(steps - kPrefetchSteps, 0); step < steps - 2; ++step) own.prefetch(p, step);
  auto out = backward_step(0, own.prepare(p, last));
  each_step_in_chunks(p, steps, [&](int round) {
    const int step = steps - 1 - round;
    auto in = next;
    if constexpr (kFetchesFirst) next = own.fetch(p, max(step - 2, 0));
    own.store(p, step, out);
    if constexpr (kFetchesLate) in = own.fetch(p, max(step - 1, 0));
    const auto ready = own.prepare(p, in);
    if constexpr (!kFetchesLate && !kFetchesFirst) next = own.fetch(p, max(step - 2, 0));
    own.prefetch(p, max(step - kPrefetchSteps, 0));
    float d_h[kUnits];
    ptx::finish_before_barrier(ready.jacobian, p.steps >> 31);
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

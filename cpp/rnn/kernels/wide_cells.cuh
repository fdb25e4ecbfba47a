// The cell warps of the wide kernel. Between rounds a row's state waits in registers if the plan
// has room, or else in the results, where only its own thread reads it.
#pragma once

#include "rnn/kernels/wide_exchange.cuh"

namespace seqops::rnn {

template <class Block>
class WideCells {
  static constexpr bool kBackward = Block::kBackward;
  using Math = typename Block::Math;
  using Cell = typename Block::Cell;
  using Units = std::conditional_t<kBackward, BackwardUnits<Math, Cell, kUnitsPerThread>,
                                   ForwardUnits<Math, Cell, kUnitsPerThread>>;
  using Exchange = WideExchange<Block>;
  using Visit = typename Exchange::Visit;
  static constexpr int kVisits = Block::kPlan.visits();
  static constexpr bool kHoldsStates = Block::kPlan.holds_states;

  struct Loaded {
    Units own;
    typename Units::Fetched in;
  };

 public:
  __device__ WideCells(const Block& block, uint32_t thread)
      : block_(block),
        p_(block.problem),
        steps_(block.steps()),
        exchange_(block, thread),
        first_(units_of({})) {}

  // A visit's loads start during the visit before, unless that could write the state they read.
  // Waiting for a cluster's sums also waits for loads, so forward they start only after that.
  __device__ __forceinline__ void run() {
    if constexpr (kHoldsStates) load_states();
    Loaded next = load({});
#pragma unroll 1
    for (Visit visit; visit.round <= steps_; visit = visit.next()) {
      Loaded now = next;
      now.own.bias = first_.bias;
      if constexpr (kHoldsStates) take_state(now.own);
      const auto receive = [&](typename Exchange::Sums& sums) {
        exchange_.receive(sums, visit);
        if (kVisits > 1 && !kBackward) next = load(visit.next());
      };
      if (kVisits > 1 && kBackward) next = load(visit.next());
      if constexpr (kBackward) {
        go_back(now, visit, receive);
      } else {
        go_forward(now, visit, receive);
      }
      if constexpr (kHoldsStates) queue_state(now.own);
      if constexpr (kVisits == 1) next = load(visit.next());
    }
    if constexpr (kBackward) first_.store_bias_gradient(p_);
#pragma unroll 1
    for (Visit visit; visit.round == 0; visit = visit.next()) {
      Units own = units_of(visit);
#pragma unroll 1
      for (int step = steps_; step < p_.steps; ++step) own.pad(p_, step);
    }
  }

 private:
  __device__ int step(int round) const { return kBackward ? steps_ - 1 - round : round - 1; }

  __device__ Units units_of(Visit visit) const {
    return Units(p_, block_.layer, exchange_.row(visit), exchange_.unit(),
                 exchange_.is_taken(visit));
  }

  // The states wait in a queue, in the order of their visits, so that every index is a constant.
  __device__ __forceinline__ void take_state(Units& own) const {
#pragma unroll
    for (int u = 0; u < kUnitsPerThread; ++u) own.carried(u) = states_[0][u];
  }

  __device__ __forceinline__ void queue_state(Units& own) {
#pragma unroll
    for (int u = 0; u < kUnitsPerThread; ++u) {
#pragma unroll
      for (int i = 1; i < kVisits; ++i) states_[i - 1][u] = states_[i][u];
      states_[kVisits - 1][u] = own.carried(u);
    }
  }

  __device__ __forceinline__ void load_states() {
#pragma unroll
    for (uint32_t index = 0; index < kVisits; ++index) {
      Units own = units_of({0, index});
      own.start(p_);
      queue_state(own);
    }
  }

  __device__ __forceinline__ Loaded load(Visit visit) const {
    Units own = units_of(visit);
    if (!kHoldsStates) own.start(p_, visit.round == 0);
    return {own, own.fetch(p_, max(min(step(visit.round), p_.steps - 1), 0))};
  }

  template <class Receive>
  __device__ __forceinline__ void go_forward(Loaded& now, Visit visit, Receive receive) {
    float hidden_sides[kUnitsPerThread * Cell::kGates], h[kUnitsPerThread];
    receive(hidden_sides);
    typename Units::Outputs out;
    if (visit.round > 0) out = now.own.advance(p_, step(visit.round), now.in, hidden_sides);
    now.own.read_h(h);
    if (now.own.index.real) exchange_.write_operand(visit, 0, h);
    exchange_.hand_over(visit);
    if (!kHoldsStates || visit.round == steps_) now.own.finish(p_);
    if (visit.round > 0) now.own.store(p_, step(visit.round), out);
  }

  template <class Receive>
  __device__ __forceinline__ void go_back(Loaded& now, Visit visit, Receive receive) {
    const auto ready = now.own.prepare(p_, now.in);
    ptx::finish_before_barrier(ready.jacobian, p_.steps >> 31);
    float d_h[kUnitsPerThread];
    receive(d_h);
    now.own.absorb(d_h);
    const auto out = now.own.backward_step(p_, step(visit.round), ready);
#pragma unroll
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      float sides[kUnitsPerThread];
#pragma unroll
      for (int u = 0; u < kUnitsPerThread; ++u) sides[u] = out.hidden_side(u, gate);
      if (now.own.index.real) exchange_.write_operand(visit, gate, sides);
    }
    exchange_.hand_over(visit);
    if (visit.round == steps_) return now.own.finish(p_);
    if (!kHoldsStates) now.own.suspend(p_);
    now.own.store(p_, step(visit.round), out);
    first_.take_bias_gradient(now.own);
  }

  const Block& block_;
  const Problem& p_;
  const int steps_;
  const Exchange exchange_;
  State states_[kHoldsStates ? kVisits : 1][kUnitsPerThread] = {};
  Units first_;  // of the thread's first row, which keeps the bias and its gradient for all rows
};

}  // namespace seqops::rnn

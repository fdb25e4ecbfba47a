// The cell warps of the wide kernel. A thread keeps its four units, and takes them through one row
// after another. Between rounds a row's state waits in the results, where only that thread reads
// it.
#pragma once

#include "rnn/kernels/wide_block.cuh"

namespace seqops::rnn {

template <class Block>
class WideCells {
  static constexpr WidePlan kPlan = Block::kPlan;
  static constexpr bool kBackward = Block::kBackward;
  using Math = typename Block::Math;
  using Cell = typename Block::Cell;
  using Units = std::conditional_t<kBackward, BackwardUnits<Math, Cell, kUnitsPerThread>,
                                   ForwardUnits<Math, Cell, kUnitsPerThread>>;
  static constexpr int kSumsPerUnit = kBackward ? 1 : Cell::kGates;
  static constexpr int kRowThreads = kPlan.units / kUnitsPerThread, kPasses = kPlan.passes();
  static constexpr int kVisits = kPlan.visits();

  // One row in one round.
  struct Visit {
    int round = 0;
    uint32_t index = 0;

    __device__ int pass() const { return index % kPasses; }
    __device__ int group() const { return index / kPasses % kPlan.gemm_groups; }
    __device__ int turn() const { return index / kPasses / kPlan.gemm_groups; }
    __device__ Visit next() const {
      return index + 1 == kVisits || kVisits == 1 ? Visit{round + 1} : Visit{round, index + 1};
    }
  };

  struct Loaded {
    Units own;
    typename Units::Fetched in;
  };

 public:
  __device__ WideCells(const Block& block, uint32_t thread)
      : block_(block),
        p_(block.problem),
        steps_(block.steps()),
        line_(thread / kRowThreads),
        own_unit_(thread % kRowThreads * kUnitsPerThread),
        unit_(block.column_tile * kPlan.units + own_unit_),
        first_(units_of({})) {}

  // A visit's loads start during the visit before, unless that writes the state which they read.
  // Waiting for a cluster's sums also waits for loads, so forward they start only after that.
  __device__ __forceinline__ void run() {
    Loaded next = load({});
#pragma unroll 1
    for (Visit visit; visit.round <= steps_; visit = visit.next()) {
      Loaded now = next;
      now.own.bias = first_.bias;
      const auto receive = [&](float (&sums)[kUnitsPerThread* kSumsPerUnit]) {
        await_sums(visit);
        add_up_sums(sums, visit);
        if constexpr (kVisits > 1) {
          ptx::finish_before_barrier(sums, p_.steps >> 31);
          free_sums(visit);
          if (!kBackward) next = load(visit.next());
        }
      };
      if (kVisits > 1 && kBackward) next = load(visit.next());
      if constexpr (kBackward) {
        go_back(now, visit, receive);
      } else {
        go_forward(now, visit, receive);
      }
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
  __device__ int own_row(Visit visit) const { return visit.pass() * kPlan.pass_rows() + line_; }
  __device__ int row(Visit visit) const {
    return block_.first_row(visit.turn()) + visit.group() * kPlan.rows +
           block_.split * kPlan.own_rows() + own_row(visit);
  }
  __device__ int step(int round) const { return kBackward ? steps_ - 1 - round : round - 1; }

  __device__ Units units_of(Visit visit) const {
    return Units(p_, block_.layer, row(visit), unit_,
                 line_ < kPlan.pass_rows() && own_row(visit) < kPlan.own_rows());
  }

  __device__ __forceinline__ Loaded load(Visit visit) const {
    Units own = units_of(visit);
    own.start(p_, visit.round == 0);
    return {own, own.fetch(p_, max(min(step(visit.round), p_.steps - 1), 0))};
  }

  __device__ void await_sums(Visit visit) const {
    if (visit.pass() > 0) return;
    const int parity = visit.round * (kVisits / kPasses) + visit.index / kPasses & 1;
    if constexpr (kPlan.splits > 1) {
      ptx::mbarrier_wait_cluster(block_.sums_filled(), parity);
    } else {
      ptx::mbarrier_wait(block_.sums_filled(), parity);
    }
    if (line_ == 0 && own_unit_ == 0) block_.expect_sums();
  }

  __device__ void free_sums(Visit visit) const {
    if (visit.pass() < kPasses - 1) return;
    const uint32_t freed = block_.sums_freed((visit.group() + 1) % kPlan.gemm_groups);
    const int lane = threadIdx.x % 32;
    ptx::mbarrier_arrive_as_warp(freed);
    if (kPlan.splits > 1 && lane < kPlan.splits && lane != block_.split)
      ptx::mbarrier_arrive_at(ptx::mapa(freed, lane));
  }

  // Over the splits, in a fixed order.
  __device__ __forceinline__ void add_up_sums(float (&sums)[kUnitsPerThread * kSumsPerUnit],
                                              Visit visit) const {
    using Sum = typename Block::Sum;
    const uint32_t first = block_.sums() + own_unit_ * sizeof(Sum) +
                           min(own_row(visit), kPlan.own_rows() - 1) * kPlan.sums_stride();
#pragma unroll
    for (int i = 0; i < kPlan.splits * kSumsPerUnit; ++i) {
      const int split = i / kSumsPerUnit, gate = i % kSumsPerUnit;
      const auto part = ptx::load_shared<Pack<Sum, kUnitsPerThread>>(
          first + split * kPlan.own_rows() * kPlan.sums_stride() +
          gate * kPlan.units * sizeof(Sum));
#pragma unroll
      for (int u = 0; u < kUnitsPerThread; ++u) {
        float& sum = sums[u * kSumsPerUnit + gate];
        sum = split ? sum + part[u] : part[u];
      }
    }
  }

  __device__ void write_operand(const Units& own, Visit visit, int first_k,
                                const float (&values)[kUnitsPerThread]) const {
    const uint32_t at = (first_k + unit_) * sizeof(typename Math::Element);
    char* to = block_.operand(visit.round + 1) + place_in_stages(row(visit), at, kPlan.all_rows());
    if (own.index.real) as_operand<Math>(values).store(to);
  }

  // What no other block waits for is stored only after this.
  __device__ void hand_over(Visit visit) const {
    if (visit.pass() == kPasses - 1)
      ptx::mbarrier_arrive_as_warp(block_.written(visit.turn() / kPlan.batch_turns()));
    if constexpr (kVisits == 1) {
      free_sums(visit);
      // The announcement would wait for the next step's loads too.
      ptx::mbarrier_wait(block_.announced(), visit.round & 1);
    }
  }

  template <class Receive>
  __device__ __forceinline__ void go_forward(Loaded& now, Visit visit, Receive receive) {
    float hidden_sides[kUnitsPerThread * Cell::kGates], h[kUnitsPerThread];
    receive(hidden_sides);
    typename Units::Outputs out;
    if (visit.round > 0) out = now.own.advance(p_, step(visit.round), now.in, hidden_sides);
    now.own.read_h(h);
    write_operand(now.own, visit, 0, h);
    hand_over(visit);
    now.own.finish(p_);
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
      write_operand(now.own, visit, gate * Block::kUnits, sides);
    }
    hand_over(visit);
    if (visit.round == steps_) return now.own.finish(p_);
    now.own.suspend(p_);
    now.own.store(p_, step(visit.round), out);
    first_.take_bias_gradient(now.own);
  }

  const Block& block_;
  const Problem& p_;
  const int steps_, line_, own_unit_, unit_;
  Units first_;  // of the thread's first row, which keeps the bias and its gradient for all rows
};

}  // namespace seqops::rnn

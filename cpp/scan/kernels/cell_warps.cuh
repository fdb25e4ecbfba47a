// The cell warps of a generated cell, in the persistent and compact kernels.
//
// Their GEMM holds all the step's matrices as one, and multiplies by it once for each product. It
// is bound by latency, so the gates that a product does not need cost little.
#pragma once

#include "rnn/kernels/compact_cells.cuh"
#include "scan/kernels/totals.cuh"
#include "scan/kernels/units.cuh"

namespace seqops::scan {

template <class Cell>
constexpr int products_before(int exchange) {
  int count = 0;
  for (int k = 0; k < exchange; ++k) count += Cell::exchange(k).totals == 0;
  return count;
}

struct NoTotals {
  __device__ NoTotals(const auto&...) {}
};

template <class OperandSender, class SumReceiver, class Group>
class CellWarp {
  using Cell = typename Group::Cell;
  using Coords = rnn::ThreadCoords<Group>;
  static constexpr rnn::KernelPlan kPlan = Group::kPlan;
  static constexpr int kCount = kPlan.units_per_thread, kExchanges = Cell::kExchanges;
  static constexpr int kProducts = products_before<Cell>(kExchanges);
  static constexpr int kSent = Group::kBackward ? Cell::kGates : 1;
  static constexpr int kReceived = Group::kBackward ? 1 : Cell::kGates;
  using Own = Units<Group, kCount>;
  using Step = typename Own::Step;

  // The next step is prepared during the last product, which is the longest wait. By then most of
  // this step's registers are free.
  static constexpr int preparing_exchange() {
    for (int k = kExchanges - 1; k >= 0; --k) {
      if (Cell::exchange(k).totals == 0) return k;
    }
    return kExchanges - 1;
  }

 public:
  __device__ CellWarp(const Group& group, const Coords& coords,
                      const PersistentArguments& arguments)
      : problem_(group.problem),
        steps_(arguments.arrays.steps),
        own_(units_of(group, coords, arguments.arrays)),
        sender_(group, coords,
                (Group::kBackward ? coords.unit * kSent : group.rank * kPlan.units + coords.unit) *
                    Group::kSize),
        receiver_(group, coords),
        totals_(group, coords, arguments.totals_mailboxes) {}

  __device__ __forceinline__ void run() {
    Step step = own_.start();
    Own::prepare(step, own_.fetch(0));
    if constexpr (kPlan.scope == rnn::Scope::kCompact) {
      begin(step);
      const auto fetch = [&](int index) { return own_.fetch(index + 1); };
      rnn::each_round<kPlan.fetch_depth>(steps_, fetch, [&](int index, auto in, auto fetch_ahead) {
        take(step, index, [&] { return fetch_ahead(), in; });
      });
    } else {
      auto fetched = own_.fetch(1);
      begin(step);
      rnn::each_step_in_chunks(problem_, steps_, [&](int index) {
        take(step, index, [&] {
          const auto in = fetched;
          fetched = own_.fetch(index + 2);
          return in;
        });
      });
    }
    own_.finish(step);
  }

 private:
  __device__ __forceinline__ void begin(Step& step) {
#pragma unroll 1
    for (int index = 2; index < min(rnn::kPrefetchSteps, steps_); ++index) own_.prefetch(index);
    if (kProducts > 0) sender_.announce(0);
    start<0>(step, 0);
    own_.template store<0>(step, 0);
  }

  // Ends one step and starts the next. A phase's results are stored only once the next exchange is
  // on its way.
  template <class NextInputs>
  __device__ __forceinline__ void take(Step& step, int index, NextInputs next_inputs) {
    Step next = step;
    for_each_index<kExchanges>([&]<int kK>(Index<kK>) {
      if constexpr (kK > 0) {
        start<kK>(step, index);
        own_.template store<kK>(step, index);
      }
      if constexpr (kK == preparing_exchange()) {
        const auto in = next_inputs();
        own_.prefetch(index + rnn::kPrefetchSteps);
        prepare_now(next, in);
      }
      receive<kK>(step, index);
    });
    Own::template run<kExchanges>(step);
    Own::pass_state(step, next);
    start<0>(next, index + 1);
    own_.template store<kExchanges>(step, index);
    own_.template store<0>(next, index + 1, index + 1 < steps_);
    step = next;
  }

  __device__ static Own units_of(const Group& group, const Coords& coords, const Arrays& arrays) {
    const int rows = group.problem.rows, unit = group.rank * kPlan.units + coords.unit;
    const int row = group.first_row + coords.tile * kPlan.rows + coords.row;
    const int instance = group.layer / Group::kDirections, head = group.layer % Group::kDirections;
    return Own(arrays, int64_t(instance) * rows + row, head, unit,
               coords.taken && row < rows && unit < Group::kUnits, 0, 0, arrays.steps);
  }

  __device__ __forceinline__ void prepare_now(Step& step, const typename Own::Fetched& in) const {
    Own::prepare(step, in);
    if constexpr (Cell::kPrepared > 0 && kPlan.scope != rnn::Scope::kCompact) {
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        ptx::compute_now(step.of[u].prepared);
        if (Group::kBackward) ptx::finish_before_barrier(step.of[u].prepared, steps_ >> 31);
      }
    }
  }

  // Products and totals each count their own rounds.
  template <int kK>
  __device__ static int round_of(int index) {
    constexpr int kBefore = products_before<Cell>(kK);
    constexpr bool kIsProduct = Cell::exchange(kK).totals == 0;
    return kIsProduct ? index * kProducts + kBefore
                      : index * (kExchanges - kProducts) + kK - kBefore;
  }

  // Runs phase kK and starts its exchange. Units that only fill a block send zeros, whatever they
  // hold.
  template <int kK>
  __device__ __forceinline__ void start(Step& step, int index) {
    constexpr int kTotals = Cell::exchange(kK).totals;
    Own::template run<kK>(step);
    const bool wanted = kK > 0 || index < steps_;
    if constexpr (kTotals > 0) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        sums[i] = step.of[0].sent[i];
#pragma unroll
        for (int u = 1; u < kCount; ++u) sums[i] += step.of[u].sent[i];
        sums[i] = counts() ? sums[i] : 0.f;
      }
      totals_.template send<kTotals>(sums, round_of<kK>(index), wanted);
    } else {
      float operand[kCount * kSent];
#pragma unroll
      for (int i = 0; i < kCount * kSent; ++i)
        operand[i] = counts() ? step.of[i / kSent].sent[i % kSent] : 0.f;
      sender_.send(operand, round_of<kK>(index), wanted);
    }
  }

  __device__ bool counts() const {
    return kPlan.blocks * kPlan.units == Group::kUnits || own_.real;
  }

  template <int kK>
  __device__ __forceinline__ void receive(Step& step, int index) const {
    constexpr int kTotals = Cell::exchange(kK).totals;
    const int round = round_of<kK>(index);
    if constexpr (kTotals > 0) {
      float sums[4];
      totals_.template receive<kTotals>(sums, round);
#pragma unroll
      for (int i = 0; i < kCount * kTotals; ++i)
        step.of[i / kTotals].received[i % kTotals] = sums[i % kTotals];
    } else {
      if (round + 1 < steps_ * kProducts) sender_.announce(round + 1);
      float sums[kCount * kReceived];
      receiver_.receive(sums, round);
#pragma unroll
      for (int i = 0; i < kCount * kReceived; ++i)
        step.of[i / kReceived].received[i % kReceived] = sums[i];
    }
  }

  const rnn::Problem& problem_;
  const int steps_;
  const Own own_;
  OperandSender sender_;
  const SumReceiver receiver_;
  const std::conditional_t<(kProducts < kExchanges), Totals<Group>, NoTotals> totals_;
};

}  // namespace seqops::scan

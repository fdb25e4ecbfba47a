// How a cell thread of the wide kernel gets its sums, and passes on the next operand. It keeps its
// four units, and visits one row after another with them.
#pragma once

#include "rnn/kernels/wide_block.cuh"

namespace seqops::rnn {

template <class Block>
class WideExchange {
  static constexpr WidePlan kPlan = Block::kPlan;
  static constexpr int kRowThreads = kPlan.units / kUnitsPerThread, kPasses = kPlan.passes();
  static constexpr int kVisits = kPlan.visits();

 public:
  static constexpr int kSumsPerUnit = Block::kBackward ? 1 : Block::Cell::kGates;
  using Sums = float[kUnitsPerThread * kSumsPerUnit];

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

  __device__ WideExchange(const Block& block, uint32_t thread)
      : block_(block),
        line_(thread / kRowThreads),
        own_unit_(thread % kRowThreads * kUnitsPerThread) {}

  __device__ int unit() const { return block_.column_tile * kPlan.units + own_unit_; }
  __device__ int row(Visit visit) const {
    return block_.first_row(visit.turn()) + visit.group() * kPlan.rows +
           block_.split * kPlan.own_rows() + own_row(visit);
  }
  // A pass may have threads left over.
  __device__ bool is_taken(Visit visit) const {
    return line_ < kPlan.pass_rows() && own_row(visit) < kPlan.own_rows();
  }

  __device__ __forceinline__ void receive(Sums& sums, Visit visit) const {
    await_sums(visit);
    add_up_sums(sums, visit);
    if constexpr (kVisits > 1) {
      ptx::finish_before_barrier(sums, block_.problem.steps >> 31);
      free_sums(visit);
    }
  }

  // Forward there is only gate 0, for h.
  __device__ void write_operand(Visit visit, int gate,
                                const float (&values)[kUnitsPerThread]) const {
    const uint32_t at = (gate * Block::kUnits + unit()) * sizeof(typename Block::Element);
    as_operand<typename Block::Math>(values).store(
        block_.operand(visit.round + 1) + place_in_stages(row(visit), at, kPlan.all_rows()));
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

 private:
  __device__ int own_row(Visit visit) const { return visit.pass() * kPlan.pass_rows() + line_; }

  __device__ void await_sums(Visit visit) const {
    if (visit.pass() > 0) return;
    const int parity =
        (visit.round * (kVisits / kPasses) + visit.index / kPasses) / kPlan.sums_copies & 1;
    if constexpr (kPlan.splits > 1) {
      ptx::mbarrier_wait_cluster(block_.sums_filled(visit.group()), parity);
    } else {
      ptx::mbarrier_wait(block_.sums_filled(visit.group()), parity);
    }
    if (line_ == 0 && own_unit_ == 0) block_.expect_sums(visit.group());
  }

  __device__ void free_sums(Visit visit) const {
    if (visit.pass() < kPasses - 1) return;
    const uint32_t freed =
        block_.sums_freed((visit.group() + kPlan.sums_copies) % kPlan.gemm_groups);
    const int lane = threadIdx.x % 32;
    ptx::mbarrier_arrive_as_warp(freed);
    if (kPlan.splits > 1 && lane < kPlan.splits && lane != block_.split)
      ptx::mbarrier_arrive_at(ptx::mapa(freed, block_.rank_of_split(lane)));
  }

  // Over the splits, in a fixed order.
  __device__ __forceinline__ void add_up_sums(Sums& sums, Visit visit) const {
    using Sum = typename Block::Sum;
    const uint32_t first = block_.sums(visit.group()) + own_unit_ * sizeof(Sum) +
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

  const Block& block_;
  const int line_, own_unit_;
};

}  // namespace seqops::rnn

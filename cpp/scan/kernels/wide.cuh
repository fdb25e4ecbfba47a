// The wide kernel for a generated cell whose only exchange is one product.
//
// A visit ends one step of a row and starts the next. The visits of a round are unrolled, so that
// the compiler keeps just those of a row's values that its next visit needs.
#pragma once

#include "rnn/kernels/wide.cuh"
#include "scan/kernels/units.cuh"

namespace seqops::scan {

template <class Block>
class WideCells {
  static constexpr bool kBackward = Block::kBackward;
  static constexpr int kCount = rnn::kUnitsPerThread, kVisits = Block::kPlan.visits();
  using Cell = typename Block::Cell;
  using Exchange = rnn::WideExchange<Block>;
  using Visit = typename Exchange::Visit;
  using Own = Units<Block, kCount>;
  using Step = typename Own::Step;

  // Several rows' constants would not fit the registers, so each visit loads its own.
  struct Loaded {
    Step constants;
    typename Own::Fetched in;
  };

 public:
  __device__ WideCells(const Block& block, uint32_t thread, const WideArguments& arguments)
      : block_(block), exchange_(block, thread), arguments_(arguments) {}

  __device__ __forceinline__ void run() {
    Step steps[kVisits] = {};
    loaded_ = load({});
#pragma unroll 1
    for (int round = 0; round <= arguments_.arrays.steps; ++round) {
      for_each_index<kVisits>([&]<int kI>(Index<kI>) { take({round, kI}, steps[kI]); });
    }
  }

 private:
  __device__ Own units_of(Visit visit) const {
    // Kept out of the loop, all the visits' addresses would spill.
    const int rows = block_.problem.rows;
    const int row = ptx::settled(arguments_.first_row + exchange_.row(visit));
    const int instance = block_.layer / Block::kDirections, unit = exchange_.unit();
    return Own(arguments_.arrays, int64_t(instance) * rows + row, block_.layer % Block::kDirections,
               unit, exchange_.is_taken(visit) && row < rows && unit < Block::kUnits, 0, 0,
               arguments_.arrays.steps);
  }

  __device__ __forceinline__ Loaded load(Visit visit) const {
    const Own own = units_of(visit);
    return {own.with_constants(), own.fetch(visit.round)};
  }

  // The next visit's loads start where those of a built-in cell do: see rnn/kernels/wide_cells.cuh.
  __device__ __forceinline__ void take(Visit visit, Step& step) {
    const Own own = units_of(visit);
    Step next = loaded_.constants;
    Own::prepare(next, loaded_.in);
    if (kVisits > 1 && kBackward) loaded_ = load(visit.next());
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      if constexpr (kBackward && Cell::kPrepared > 0)
        ptx::finish_before_barrier(next.of[u].prepared, own.steps >> 31);
#pragma unroll
      for (int i = 0; i != Cell::kConstants; ++i) step.of[u].constants[i] = next.of[u].constants[i];
    }

    typename Exchange::Sums sums;
    exchange_.receive(sums, visit);
    if (kVisits > 1 && !kBackward) loaded_ = load(visit.next());
#pragma unroll
    for (int i = 0; i < kCount * Exchange::kSumsPerUnit; ++i)
      step.of[i / Exchange::kSumsPerUnit].received[i % Exchange::kSumsPerUnit] = sums[i];
    Own::template run<1>(step);
    Own::pass_state(step, next);
    if (visit.round == 0) Own::pass_state(own.start(), next);
    Own::template run<0>(next);
#pragma unroll
    for (int gate = 0; gate < (kBackward ? Cell::kGates : 1); ++gate) {
      float operand[kCount];
#pragma unroll
      for (int u = 0; u < kCount; ++u) operand[u] = next.of[u].sent[gate];
      if (own.real) exchange_.write_operand(visit, gate, operand);
    }
    exchange_.hand_over(visit);

    own.template store<1>(step, visit.round - 1, visit.round > 0);
    own.template store<0>(next, visit.round, visit.round < own.steps);
    if (visit.round == own.steps) own.finish(step);
    if (kVisits == 1) loaded_ = load(visit.next());
    step = next;
  }

  const Block& block_;
  const Exchange exchange_;
  const WideArguments& arguments_;
  Loaded loaded_;
};

template <class Config>
__global__ __launch_bounds__(Config::kPlan.threads(),
                             1) void wide_scan(const __grid_constant__ WideArguments arguments) {
  using Block = rnn::WideBlock<Config>;
  const Block block(arguments.layers.problem, arguments.layers);
  rnn::take_wide_roles(block,
                       [&](uint32_t thread) { WideCells<Block>(block, thread, arguments).run(); });
}

}  // namespace seqops::scan

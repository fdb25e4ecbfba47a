// The forward pass of the fused kernel's multiplying warpgroups. Both GEMMs of a step add into the
// same accumulators, and that of x runs while h is still on its way.
#pragma once

#include "rnn/kernels/fused_thread.cuh"

namespace seqops::rnn {

template <class Block>
class FusedForward : FusedThread<Block> {
  using Base = FusedThread<Block>;
  using Base::block_, Base::p_, Base::group_, Base::kPlan, Base::kUnits, Base::kRows,
      Base::kMatrices;
  using typename Base::Cell, typename Base::Element, typename Base::Matrix;
  static constexpr int kGates = Cell::kGates;
  static constexpr bool kSplitsGate = kPlan.has_split_gate();
  // A split gate's hidden side has a matrix of its own, the last.
  using Accumulators = Matrix[kMatrices + kSplitsGate];

 public:
  __device__ FusedForward(const Block& block, int group) : Base(block, group) {}

  __device__ __forceinline__ void run() {
    uint32_t round = 0;
    block_.each_tile([&](const RowTile& tile) {
      start(tile, round++);
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, ++round) {
        const uint32_t cut = tile.cut_after(step);
        Accumulators acc;
        multiply(acc, round);
        const uint32_t active = tile.active(step), cuts = tile.cuts(cut);
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          advance(acc, row, Base::has(active, row), Base::has(cuts, row), round);
        this->hand_over(round);
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) this->index(tile, row).store_state(p_, state_[row]);
      await_h(round - 1);
    });
  }

 private:
  __device__ __forceinline__ void start(const RowTile& tile, uint32_t round) {
    const uint32_t cuts = tile.cuts(tile.cut_after(-1));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const bool cut = Base::has(cuts, row);
      this->index(tile, row).load_state(p_, cut ? nullptr : p_.h_in, cut ? nullptr : p_.c_in,
                                        state_[row]);
    }
    // These waits only keep the copying warps from falling too far behind.
    block_.loaded().wait(round);
    block_.stored().wait(round - kOutputStages);
#pragma unroll
    for (int row = 0; row < kRows; ++row) pass_on_h(row, round);
    this->hand_over(round);
  }

  __device__ void await_h(uint32_t round) const {
    (kPlan.blocks > 1 ? block_.exchanged() : block_.written()).wait(round);
  }

  __device__ __forceinline__ void multiply(Accumulators& acc, uint32_t round) const {
    constexpr int kMatrixBytes = kPlan.input_matrix_bytes();
    const uint64_t weights = Base::descriptor(block_.shared + group_ * kMatrices * kMatrixBytes);
    const uint64_t x = Base::descriptor(block_.stage(round));
    const uint64_t h = Base::descriptor(block_.exchange(round - 1));
    block_.loaded().wait(round);
    ptx::wgmma_fence();
    for_each_index<kPlan.input_wgmmas()>([&]<int kI>(Index<kI>) {
      const uint64_t matrix = ptx::moved(weights, kI % kMatrices * kMatrixBytes);
      ptx::wgmma<Element, 0, 0, (kI >= kMatrices)>(
          acc[kI % kMatrices], Base::along_k(matrix, kI, kMatrixRows), Base::along_k(x, kI));
    });
    await_h(round - 1);
    // The two warpgroups take turns here, so that each one's cells overlap the other's GEMMs.
    if (group_ == 1) ptx::bar_sync(1, 256);
    ptx::wgmma_fence();
    for_each_index<kPlan.hidden_wgmmas()>([&]<int kI>(Index<kI>) {
      constexpr bool kApart = kSplitsGate && kI % kMatrices == kMatrices - 1;
      this->template multiply_hidden<kI, !kApart>(acc[kI % kMatrices + kApart], h);
    });
    ptx::wgmma_commit_group();
    if (kPlan.groups > 1 && group_ == 0) ptx::bar_arrive(1, 256);
    block_.stored().wait(round - kOutputStages);
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(acc);
  }

  __device__ __forceinline__ void advance(const Accumulators& acc, int row, bool active, bool cut,
                                          uint32_t round) {
    float gates[kUnits * kGates], extra[kUnits], h_prev[kUnits], y[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      float sums[kGates], apart[kGates];
#pragma unroll
      for (int g = 0; g < kGates; ++g) {
        const int at = g * kUnits + u;
        const bool is_split = kSplitsGate && g == kGates - 1;
        sums[g] = Base::sum(acc[at / 2], at % 2, row);
        // The compiler knows that adding -0 changes nothing.
        apart[g] = is_split ? Base::sum(acc[at / 2 + is_split], at % 2, row) : -0.f;
      }
      State &state = state_[row][u], next = state;
      const auto saved = Cell::forward(p_.clip, sums, apart, this->bias_.of[u], next);
#pragma unroll
      for (int g = 0; g < kGates; ++g) gates[u * kGates + g] = saved.gates[g];
      extra[u] = saved.extra, h_prev[u] = active ? state.h : 0.f, y[u] = active ? next.h : 0.f;
      state = cut ? State{} : active ? next : state;
    }
    pass_on_h(row, round);
    put<kYSequence>(row, round, y);
    put<kGatesSequence>(row, round, gates);
    put<kExtraSequence>(row, round, extra);
    put<kHPrevSequence>(row, round, h_prev);
  }

  // The units that only fill the block stay zero. An infinite x would make them NaN.
  __device__ void pass_on_h(int row, uint32_t round) const {
    float h[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) h[u] = state_[row][u].h;
    if (this->is_real())
      Base::write(block_.exchange(round), row, this->unit(), as_operand<typename Block::Math>(h));
  }

  template <int kSequence, int kCount>
  __device__ void put(int row, uint32_t round, const float (&values)[kCount]) const {
    if constexpr (kPlan.stored() >> kSequence & 1) {
      constexpr int kStart = kPlan.offset(kPlan.stored(), kSequence);
      Base::write(block_.output_stage(round) + kStart, row, this->own_unit() * (kCount / kUnits),
                  Pack<Element, kCount>::of(values));
    }
  }

  State state_[kRows][kUnits];
};

}  // namespace seqops::rnn

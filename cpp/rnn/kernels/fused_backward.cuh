// The backward pass of the fused kernel's multiplying warpgroups. The gates' gradients overwrite
// the saved gates in their stage, which is then both stored and the operand of the next round's
// GEMM. The Jacobians are computed while that GEMM runs.
#pragma once

#include "rnn/kernels/fused_thread.cuh"

namespace seqops::rnn {

template <class Block>
class FusedBackward : FusedThread<Block> {
  using Base = FusedThread<Block>;
  using Base::block_, Base::p_, Base::kPlan, Base::kUnits, Base::kRows, Base::kMatrices;
  using typename Base::Cell, typename Base::Element, typename Base::Matrix;
  static constexpr int kGates = Cell::kGates, kBiases = Cell::kBiases;
  using Packed = Pack<Element, kUnits>;
  using Gates = Pack<Element, kUnits * kGates>;
  using Accumulators = Matrix[kMatrices];

  struct Prepared {
    typename Cell::Jacobian jacobian[kUnits];
    Packed d_y;
  };

 public:
  __device__ FusedBackward(const Block& block, int group) : Base(block, group) {}

  __device__ __forceinline__ void run() {
    uint32_t round = 0;
    block_.each_tile([&](const RowTile& tile) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        this->index(tile, row).load_state(p_, p_.h_in, p_.c_in, gradient_[row]);
      float bias_gradient[kBiases][kUnits] = {};
#pragma unroll 1
      for (int step = tile.steps - 1; step >= -1; --step, ++round)
        take_round(tile, round, step, bias_gradient);
#pragma unroll
      for (int row = 0; row < kRows; ++row) this->index(tile, row).store_state(p_, gradient_[row]);
      store_bias_gradient(tile, bias_gradient);
    });
  }

 private:
  // One loop serves all rounds. The first ignores its GEMM, and the last its Jacobians.
  __device__ __forceinline__ void take_round(const RowTile& tile, uint32_t round, int step,
                                             float (&bias_gradient)[kBiases][kUnits]) {
    const uint32_t cut = tile.cut_after(step);
    Prepared ready[kRows];
    Accumulators acc;
    prepare_and_multiply(ready, acc, round);
    float d_h[kRows][kUnits];
    add_up(d_h, acc, round);

    const uint32_t cuts = tile.cuts(cut), active = tile.active(step);
#pragma unroll
    for (int i = 0; i < kRows * kUnits; ++i) {
      State& d = gradient_[i / kUnits][i % kUnits];
      if (step < tile.steps - 1) d.h += d_h[i / kUnits][i % kUnits];
      if (Base::has(cuts, i / kUnits)) d = {};
    }
    if (step >= 0 && this->is_real()) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        backward_step(ready[row], row, Base::has(active, row), round, bias_gradient);
    }
    this->hand_over(round);
  }

  __device__ __forceinline__ void prepare_and_multiply(Prepared (&ready)[kRows], Accumulators& acc,
                                                       uint32_t round) const {
    const uint64_t operand = Base::descriptor(block_.stage(round + kPlan.stages - 1));
    block_.loaded().wait(round);
    block_.written().wait(round - 1);
    ptx::wgmma_fence();
    for_each_index<kPlan.hidden_wgmmas()>([&]<int kI>(Index<kI>) {
      this->template multiply_hidden<kI, false>(acc[kI % kMatrices], operand);
    });
    ptx::wgmma_commit_group();
#pragma unroll
    for (int row = 0; row < kRows; ++row) ready[row] = prepare(row, round);
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(acc);
  }

  template <int kSequence>
  __device__ uint32_t start_of(uint32_t round) const {
    constexpr int kStart = kPlan.offset(kPlan.loaded(), kSequence);
    return block_.stage(round) + kStart;
  }

  __device__ __forceinline__ Prepared prepare(int row, uint32_t round) const {
    const uint32_t unit = this->own_unit();
    const auto of = [&](uint32_t start) { return Base::template read<Packed>(start, row, unit); };
    const Gates gates =
        Base::template read<Gates>(start_of<kGatesSequence>(round), row, unit * kGates);
    const Packed extra = of(start_of<kExtraSequence>(round));
    const Packed h_prev = Cell::kReadsHPrev ? of(start_of<kHPrevSequence>(round)) : Packed{};
    Prepared ready;
    ready.d_y = of(start_of<kYSequence>(round));
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Saved<kGates> saved{{}, extra[u]};
#pragma unroll
      for (int g = 0; g < kGates; ++g) saved.gates[g] = gates[u * kGates + g];
      ready.jacobian[u] = Cell::jacobian(p_.clip, saved, h_prev[u], this->bias_.of[u]);
    }
    ptx::compute_now(ready.jacobian);
    return ready;
  }

  // In a cluster, a thread's sum number `i` is for the same thread of the block `i` further on. The
  // sums travel in pieces [i - 1][piece][thread].
  static constexpr int kPieceRows = access_bytes(kRows * sizeof(Element)) / sizeof(Element);
  static constexpr int kPieces = kRows / kPieceRows;
  using Piece = Pack<Element, kPieceRows>;

  __device__ __forceinline__ void add_up(float (&d_h)[kRows][kUnits], const Accumulators& acc,
                                         uint32_t round) const {
#pragma unroll
    for (int i = 0; i < kUnits * kRows; ++i)
      d_h[i / kUnits][i % kUnits] = Base::sum(acc[0], i % kUnits, i / kUnits);
    if constexpr (kPlan.blocks > 1) {
      const uint32_t barrier = block_.exchanged().barrier(round);
      const auto place = [&](int piece) {
        return block_.exchange(round) + (piece * 256 + threadIdx.x) * uint32_t(sizeof(Piece));
      };
#pragma unroll
      for (int i = 0; i < (kPlan.blocks - 1) * kPieces; ++i) {
        const uint32_t further = 1 + i / kPieces, owner = (block_.rank + further) % kPlan.blocks;
        float sums[kPieceRows];
#pragma unroll
        for (int r = 0; r < kPieceRows; ++r)
          sums[r] = Base::sum(acc[further / 2], further % 2, i % kPieces * kPieceRows + r);
        ptx::st_async(ptx::mapa(place(i), owner), Piece::of(sums).words, ptx::mapa(barrier, owner));
      }
      ptx::mbarrier_wait_cluster(barrier, ptx::Signal::parity(round));
#pragma unroll
      for (int i = 0; i < (kPlan.blocks - 1) * kPieces; ++i) {
        const auto sums = ptx::load_shared<Piece>(place(i));
#pragma unroll
        for (int r = 0; r < kPieceRows; ++r) d_h[i % kPieces * kPieceRows + r][0] += sums[r];
      }
    }
  }

  __device__ __forceinline__ void backward_step(const Prepared& ready, int row, bool active,
                                                uint32_t round,
                                                float (&bias_gradient)[kBiases][kUnits]) {
    float gates[kUnits * kGates], extra[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State d{gradient_[row][u].h + ready.d_y[u], gradient_[row][u].c};
      float sides[kBiases];
      Cell::backward(ready.jacobian[u], d, sides);
      if (active) gradient_[row][u] = d;
#pragma unroll
      for (int b = 0; b < kBiases; ++b) {
        const float side = active ? sides[b] : 0.f;
        (b < kGates ? gates[u * kGates + b] : extra[u]) = side;
        bias_gradient[b][u] += side;
      }
    }
    const uint32_t unit = this->own_unit();
    Base::write(start_of<kGatesSequence>(round), row, unit * kGates, Gates::of(gates));
    if constexpr (kBiases > kGates)
      Base::write(start_of<kExtraSequence>(round), row, unit, Packed::of(extra));
  }

  // That of the whole tile goes to its first row.
  __device__ void store_bias_gradient(const RowTile& tile, float (&sums)[kBiases][kUnits]) const {
    const Indexer first = this->index(tile, 0);
#pragma unroll
    for (int b = 0; b < kBiases; ++b) {
#pragma unroll
      for (float& sum : sums[b]) {
        sum += __shfl_xor_sync(ptx::kAllLanes, sum, 1);
        sum += __shfl_xor_sync(ptx::kAllLanes, sum, 2);
      }
      if (first.real && threadIdx.x % 4 == 0)
        store_as(p_.bias_gradient + first.in_state(p_, kBiases) + b * p_.units, sums[b]);
    }
  }

  State gradient_[kRows][kUnits];
};

}  // namespace seqops::rnn

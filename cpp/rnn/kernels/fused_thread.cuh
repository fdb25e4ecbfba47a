// What a multiplying thread of the fused kernel has in both passes: its weights, and its place in
// the tile. Its warpgroup's wgmmas leave it with the sums of its own units, for a quarter of the
// rows.
#pragma once

#include "device/wgmma.cuh"
#include "rnn/kernels/fused_block.cuh"
#include "rnn/kernels/stages.cuh"

namespace seqops::rnn {

template <class Block>
class FusedThread {
 protected:
  static constexpr FusedPlan kPlan = Block::kPlan;
  static constexpr int kUnits = kPlan.units_per_thread(), kRows = kPlan.rows_per_thread();
  static constexpr int kMatrices = kPlan.matrices();
  using Cell = typename Block::Cell;
  using Element = typename Block::Element;
  using Matrix = float[kPlan.rows / 8][4];  // of accumulators

  __device__ FusedThread(const Block& block, int group)
      : block_(block), p_(block.problem), group_(group), quad_(threadIdx.x % 128 / 4) {
    const uint4* packed = reinterpret_cast<const uint4*>(block.weights()) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kPlan.hidden_wgmmas(); ++i) held_[i] = packed[i * 128 * kPlan.groups];
    Indexer(p_, block.layer, 0, unit(), true).load_bias(p_, block.layer, bias_);
  }

  // The first of the thread's units, in its block and in the layer.
  __device__ uint32_t own_unit() const { return (32 * group_ + quad_) * kUnits; }
  __device__ int unit() const { return block_.rank * kPlan.own_units() + own_unit(); }
  __device__ bool is_real() const {
    return kPlan.units == kPlan.blocks * kPlan.own_units() || unit() < kPlan.units;
  }

  // `row` counts the thread's own rows.
  __device__ static int in_tile(int row) { return row / 2 * 8 + threadIdx.x % 4 * 2 + row % 2; }
  // Whether a mask of the tile's rows includes it.
  __device__ static bool has(uint32_t rows, int row) {
    return rows >> threadIdx.x % 4 * 2 & 1u << row / 2 * 8 + row % 2;
  }
  // `half` picks one of the thread's two rows of the matrix.
  __device__ static float sum(const Matrix& acc, int half, int row) {
    return acc[row / 2][2 * half + row % 2];
  }
  __device__ Indexer index(const RowTile& tile, int row) const {
    // Settled, so that nothing of this stays in registers during the steps.
    return {p_, block_.layer, int(ptx::settled(tile.first_row)) + in_tile(row), unit(), true};
  }

  // Consecutive elements of a row, from `column` on, in the panels at `start`.
  template <class Values>
  __device__ static Values read(uint32_t start, int row, uint32_t column) {
    Values values;
    each_piece(values, start, row, column,
               []<class T>(uint32_t at, T& piece) { piece = ptx::load_shared<T>(at); });
    return values;
  }
  __device__ static void write(uint32_t start, int row, uint32_t column, auto values) {
    each_piece(values, start, row, column,
               [](uint32_t at, const auto& piece) { ptx::store_shared(at, piece); });
  }

  // Of the panels at `start`. In uniform registers, each wgmma's own then takes one addition.
  __device__ static uint64_t descriptor(uint32_t start) {
    const uint64_t both = ptx::matrix_descriptor(start, 16);
    return both >> 32 << 32 | ptx::uniform(both);
  }

  // Moves on to what a GEMM's wgmma number `index` reads, in panels of that many lines.
  __device__ static uint64_t along_k(uint64_t start, int index, int lines = kPlan.rows) {
    return ptx::moved(start, place_in_stages(0, index / kMatrices * kWgmmaBytes, lines));
  }

  // Starts wgmma number kIndex of w_hh. Unless kAdds, a matrix's first overwrites `acc`.
  template <int kIndex, bool kAdds>
  __device__ void multiply_hidden(Matrix& acc, uint64_t operand) const {
    ptx::wgmma<Element, (kAdds || kIndex >= kMatrices)>(acc, held_[kIndex],
                                                        along_k(operand, kIndex));
  }

  // The round's results are in shared memory, for wgmma and TMA to read.
  __device__ void hand_over(uint32_t round) const {
    ptx::fence_proxy_async_shared();
    ptx::mbarrier_arrive_as_warp(block_.written().barrier(round));
  }

  const Block& block_;
  const Problem& p_;
  const int group_;
  const uint32_t quad_;
  Bias<kUnits, Cell::kBiases> bias_;

 private:
  // The swizzle can part a thread's elements wherever they are not aligned.
  template <class Values, class Access>
  __device__ static void each_piece(Values& values, uint32_t start, int row, uint32_t column,
                                    Access access) {
    using Piece = Pack<Element, alignof(Values) / sizeof(Element)>;
#pragma unroll
    for (int i = 0; i < sizeof(Values) / sizeof(Piece); ++i) {
      const uint32_t at = column * sizeof(Element) + i * sizeof(Piece);
      const uint32_t place = place_in_stages(in_tile(row % 2), at, kPlan.rows);
      access(start + place + row / 2 * 8 * kLineBytes, reinterpret_cast<Piece*>(&values)[i]);
    }
  }

  uint4 held_[kPlan.hidden_wgmmas()];
};

}  // namespace seqops::rnn

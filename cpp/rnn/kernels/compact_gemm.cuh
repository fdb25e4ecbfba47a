// One warp's GEMM in the compact kernel, which leaves each lane with the sums of its own units, and
// the kernel that packs its weights.
//
// An MMA gives lane 4g + j the weights' rows g and g + 8, times the operand's columns 2j and
// 2j + 1. A cell thread wants one row of the batch. So K is split in two: those columns are the two
// splits of row j, and the weights' rows g and g + 8 are those of one sum. The lane adds its two
// matching results.
#pragma once

#include "rnn/kernels/block_group.cuh"

namespace seqops::rnn {

// How a warp reads a row of the operand. A lane gives each MMA along K eight bytes, so an MMA takes
// one chunk.
struct OperandOrder {
  int mmas, mmas_per_load;
  constexpr explicit OperandOrder(const KernelPlan& plan)
      : mmas(plan.chunks), mmas_per_load(2 - mmas % 2) {}
  constexpr int place(int mma, int split, int lane) const {
    const int load = (mma / mmas_per_load * 2 + split) * 4 + lane % 4;
    return 8 * (load * mmas_per_load + mma % mmas_per_load);
  }
};

// Writes [layer][mma][stack][thread], 16 bytes each, as mma.sync's A operand.
template <class Math, int kGates>
__global__ void pack_compact_weights(const __grid_constant__ PackingArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const KernelPlan& plan = arguments.plan;
  const OperandOrder order(plan);
  const int64_t index = int64_t(blockIdx.x) * kPackingThreads + threadIdx.x;
  if (index >= arguments.vectors) return;
  Digits digits{uint32_t(index / 32)};
  const int lane = index % 32, quad = 8 * digits.take(plan.gemm_warps) + lane / 4;
  const int piece = digits.take(plan.stack), mma = digits.take(order.mmas), layer = digits.rest;

  const Element* weights =
      static_cast<const Element*>(p.weights) + int64_t(layer) * p.units * kGates * p.units;
  constexpr int kPerWord = 4 / sizeof(Element);
  float values[4 * kPerWord];
#pragma unroll
  for (int split = 0; split < 2; ++split) {
    const int sum = quad * plan.stack + piece;
    const int first_k = order.place(mma, split, lane) / sizeof(Element);
#pragma unroll
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const int gated = p.backward ? first_k + i : sum, source = p.backward ? sum : first_k + i;
      const int unit = gated / kGates, gate = gated % kGates;
      const bool real = unit < p.units && source < p.units;
      const float weight = float(weights[real ? (source * kGates + gate) * p.units + unit : 0]);
      values[(i / kPerWord * 2 + split) * kPerWord + i % kPerWord] = real ? weight : 0.f;
    }
  }
  as_operand<Math>(values).store(p.workspace + index * 16);
}

template <class Config>
class CompactGemm {
  static constexpr KernelPlan kPlan = Config::kPlan;
  static constexpr OperandOrder kOrder{kPlan};
  static constexpr int kStack = kPlan.stack, kMmas = kOrder.mmas, kPerLoad = kOrder.mmas_per_load;
  // A short stack keeps several accumulators for each sum, or each MMA would wait for the last.
  static constexpr int kWays = std::clamp(4 / kStack, 1, ceil_div(kMmas, 4));
  using Accumulators = float[kWays][kStack][4];

 public:
  __device__ CompactGemm() {
    constexpr OperandOrder kOrder{kPlan};
    const int lane = threadIdx.x % 32, column = lane / 4;
    operand_ = ptx::kept(ptx::shared_address(persistent_shared) +
                         column / 2 * kPlan.operand_stride + kOrder.place(0, column % 2, lane));
  }

  __device__ __forceinline__ void load_weights(const Problem& p, int layer) {
    const uint4* packed = reinterpret_cast<const uint4*>(p.workspace) +
                          int64_t(layer) * kMmas * kStack * kPlan.tile_threads + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kMmas * kStack; ++i)
      weights_[i / kStack][i % kStack] = packed[i * kPlan.tile_threads];
  }

  // `copy` is the operand's offset in shared memory.
  __device__ __forceinline__ void multiply(float* sums, int copy) const {
    constexpr OperandOrder kOrder{kPlan};
    Accumulators acc = {};
#pragma unroll
    for (int first = 0; first < kMmas; first += kPerLoad) {
      const auto b =
          ptx::load_shared<Pack<float, 2 * kPerLoad>>(operand_ + copy + kOrder.place(first, 0, 0));
#pragma unroll
      for (int i = 0; i < kPerLoad * kStack; ++i) {
        const int mma = first + i / kStack, word = i / kStack * 2;
        Config::Math::mma(acc[mma % kWays][i % kStack], weights_[mma][i % kStack], b.words[word],
                          b.words[word + 1]);
      }
    }
#pragma unroll
    for (int s = 0; s < kStack; ++s) sums[s] = total(acc, s, 0) + total(acc, s, 3);
  }

 private:
  template <int kFirst = 0, int kCount = kWays>
  __device__ static float total(const Accumulators& acc, int piece, int i) {
    if constexpr (kCount == 1) {
      return acc[kFirst][piece][i];
    } else {
      return total<kFirst, kCount / 2>(acc, piece, i) +
             total<kFirst + kCount / 2, kCount - kCount / 2>(acc, piece, i);
    }
  }

  uint4 weights_[kMmas][kStack];
  uint32_t operand_;
};

}  // namespace seqops::rnn

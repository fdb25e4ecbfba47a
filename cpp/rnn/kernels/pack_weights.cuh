// The order in which the GEMM warps hold the weights, and the kernel that puts them in it.
#pragma once

#include "device/math.cuh"
#include "rnn/kernels/persistent_plan.h"

namespace seqops::rnn {

// The order of a stack's 16 * stack rows of weights. The lanes with one value of `lane / 4` hold
// 2 * stack of the sums for a batch row. These are made runs of consecutive positions, so that they
// leave as vectors: first the longest runs, then one for any that are left.
struct StackOrder {
  int sums, longest;
  constexpr StackOrder(int stack, int sum_bytes)
      : sums(2 * stack), longest(std::min(stack == 3 ? 4 : sums, 16 / sum_bytes)) {}
  constexpr int runs() const { return ceil_div(sums, longest); }
  constexpr int length(int run) const { return std::min(longest, sums - run * longest); }
  constexpr int position(int quad, int index) const {
    return index / longest * 8 * longest + quad * length(index / longest) + index % longest;
  }
};

// Forward, a thread reads its units * gates sums as vectors of this many. Each vector lies beside
// those of the other threads, which keeps the reads free of bank conflicts.
constexpr int sums_per_read(int units_per_thread, int gates) {
  return access_bytes(4 * units_per_thread * gates) / 4;
}

// Writes [layer][block][warp][slot][stack][2][lane], 16 bytes each, as mma.sync's A operand. A
// thread writes both of a lane's halves, as they share most of their index arithmetic.
template <class Math, int kGates>
__global__ void pack_weights(const __grid_constant__ PackingArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const KernelPlan& plan = arguments.plan;
  const int64_t index = int64_t(blockIdx.x) * kPackingThreads + threadIdx.x;
  if (kPackedVectors * index >= arguments.vectors) return;
  Digits digits{uint32_t(index / 32)};
  const int lane = index % 32, piece = digits.take(plan.stack);
  const int chunk = digits.take(plan.chunks), pass = digits.take(plan.passes);
  const int split = digits.take(plan.splits);
  const int columns = plan.gemm_warps / plan.splits, column = digits.take(columns);
  const int rank = digits.take(plan.blocks), layer = digits.rest;

  const StackOrder order(plan.stack, p.backward ? sizeof(Element) : 4);
  const int width = kGates * p.units;
  const int vector = sums_per_read(plan.units_per_thread, kGates),
            threads = plan.units / plan.units_per_thread;
  const Element* weights =
      static_cast<const Element*>(p.weights) + int64_t(layer) * p.units * width;
  constexpr int kPerWord = 4 / sizeof(Element);
  float values[2][4 * kPerWord];
#pragma unroll
  for (int upper = 0; upper < 2; ++upper) {
    const int m =
        (pass * columns + column) * 16 * plan.stack + order.position(lane / 4, 2 * piece + upper);
    const int own_sum = m / vector % threads * plan.units_per_thread * kGates +
                        m / vector / threads * vector + m % vector;
#pragma unroll
    for (int i = 0; i < 4 * kPerWord; ++i) {
      const int k = ((split * plan.chunks + chunk) * 16 + lane % 4 * 4) * kPerWord + i;
      const int own = p.backward ? k : own_sum, source = p.backward ? m : k;
      const int own_unit = own / kGates, gate = own % kGates, unit = rank * plan.units + own_unit;
      const bool real = m < plan.m && own_unit < plan.units && unit < p.units && source < p.units;
      // Always loading keeps all the loads in flight at once.
      const float weight = float(weights[real ? source * width + gate * p.units + unit : 0]);
      const int word = i / kPerWord;
      values[word / 2][(word % 2 * 2 + upper) * kPerWord + i % kPerWord] = real ? weight : 0.f;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half)
    as_operand<Math>(values[half]).store(p.workspace + (index / 32 * 64 + half * 32 + lane) * 16);
}

}  // namespace seqops::rnn

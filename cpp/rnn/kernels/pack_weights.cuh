// The order in which the GEMM warps hold the weights, and the kernel that puts them in it.
#pragma once

#include "rnn/kernels/block_group.cuh"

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

// Writes [layer][block][warp][slot][stack][2][lane], 16 bytes each, as mma.sync's A operand. A slot
// is one chunk of one pass: first those that a warp holds, then the spilled ones in order of use.
template <class Math>
__global__ void pack_weights(const __grid_constant__ PersistentArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const Plan& plan = arguments.plan;
  const Holding& held = plan.held;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= plan.weight_bytes / 16) return;
  Digits digits{uint32_t(index / 64)};
  const int lane = index % 32, half = index / 32 % 2, piece = digits.take(held.stack);
  const int slot = digits.take(plan.passes * plan.chunks), split = digits.take(plan.splits);
  const int columns = plan.gemm_warps / plan.splits, column = digits.take(columns);
  const int rank = digits.take(plan.blocks), layer = digits.rest;

  int pass = slot / plan.chunks, chunk = slot % plan.chunks;
  if (slot < held.slots()) {
    pass = slot / held.chunks, chunk = slot % held.chunks;
  } else if (pass < held.passes) {
    const int spilled = slot - held.slots(), per_pass = plan.chunks - held.chunks;
    pass = spilled / per_pass, chunk = held.chunks + spilled % per_pass;
  }

  const StackOrder order(held.stack, p.backward ? sizeof(Element) : 4);
  const int gates = p.gates(), width = gates * p.units;
  const int vector = sums_per_read(plan.units_per_thread, gates),
            threads = plan.units / plan.units_per_thread;
  const Element* weights =
      static_cast<const Element*>(p.weights) + int64_t(layer) * p.units * width;
  constexpr int kPerWord = 4 / sizeof(Element);
  float values[4 * kPerWord];
#pragma unroll
  for (int upper = 0; upper < 2; ++upper) {
    const int m =
        (pass * columns + column) * 16 * held.stack + order.position(lane / 4, 2 * piece + upper);
    const int own_sum = m / vector % threads * plan.units_per_thread * gates +
                        m / vector / threads * vector + m % vector;
#pragma unroll
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const int k = ((split * plan.chunks + chunk) * 16 + lane % 4 * 4 + 2 * half) * kPerWord + i;
      const int own = p.backward ? k : own_sum, source = p.backward ? m : k;
      const int own_unit = gates == 4 ? own / 4 : gates == 3 ? own / 3 : own;
      const int unit = rank * plan.units + own_unit, gate = own - own_unit * gates;
      const bool real = m < plan.m && own_unit < plan.units && unit < p.units && source < p.units;
      // Always loading keeps all the loads in flight at once.
      const float weight = weights[real ? source * width + gate * p.units + unit : 0];
      values[(i / kPerWord * 2 + upper) * kPerWord + i % kPerWord] = real ? weight : 0.f;
    }
  }
  as_operand<Math>(values).store(p.workspace + index * 16);
}

}  // namespace seqops::rnn

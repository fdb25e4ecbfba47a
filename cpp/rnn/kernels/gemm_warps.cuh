// The GEMM warps of a persistent kernel. They hold the weights for the whole sequence, as the
// A operand of mma.sync, and multiply each tile's operand by them in turn. They know no cell.
#pragma once

#include "rnn/kernels/block_exchange.cuh"

namespace seqops::rnn {

// One warp's weights. The slots that it holds in registers are spread evenly among the others, so
// that the tensor cores work on them while shared memory delivers the next.
template <class Group>
class WarpWeights {
  static constexpr KernelPlan kPlan = Group::kPlan;
  static constexpr int kSlots = kPlan.slots(), kSharedSlots = kPlan.shared_slots();
  static constexpr int kFragments = 2 * kPlan.stack;  // of a slot

  static constexpr int held_before(int slot) { return ceil_div(slot * kPlan.held_slots, kSlots); }
  static constexpr bool is_held(int slot) { return held_before(slot + 1) > held_before(slot); }

 public:
  __device__ WarpWeights(const Group& group, int warp) {
    const int lane = threadIdx.x % 32;
    const int64_t owner =
        (int64_t(group.layer) * kPlan.blocks + group.rank) * kPlan.gemm_warps + warp;
    const uint4* packed = reinterpret_cast<const uint4*>(group.problem.workspace) +
                          owner * kSlots * kFragments * 32 + lane;
    if constexpr (kSharedSlots > 0) {
      shared_ = ptx::kept(group.shared + kPlan.weights_start +
                          warp * kSharedSlots * kPlan.stack * kPieceBytes + 16 * lane);
    }
#pragma unroll
    for (int i = 0; i < kSlots * kFragments; ++i) {
      const int slot = i / kFragments;
      if (is_held(slot)) {
        held_[held_before(slot)][i % kFragments] = packed[32 * i];
      } else {
        ptx::cp_async(in_shared(slot, i % kFragments), packed + 32 * i);
      }
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
  }

  // The arguments must be constants once loops are unrolled.
  __device__ uint4 fragment(int slot, int i) const {
    return is_held(slot) ? held_[held_before(slot)][i]
                         : ptx::load_shared<uint4>(in_shared(slot, i));
  }

 private:
  __device__ uint32_t in_shared(int slot, int i) const {
    return shared_ + ((slot - held_before(slot)) * kFragments + i) * 32 * 16;
  }

  uint4 held_[kPlan.held_slots][kFragments];
  uint32_t shared_ = 0;
};

template <class OperandReceiver, class SumSender, class Group>
class GemmWarp {
  static constexpr KernelPlan kPlan = Group::kPlan;
  static constexpr bool kBackward = Group::kBackward;
  using Math = typename Group::Math;
  using GemmTurn = Turn<kPlan.tiles>;
  // Backward sums cross between blocks, so they travel in the compute type.
  using Sum = std::conditional_t<kBackward, typename Group::Element, float>;
  static constexpr int kStack = kPlan.stack, kWays = kPlan.ways();
  static constexpr int kRuns = StackOrder(kStack, sizeof(Sum)).runs();
  // Later passes work out their targets at every step, as the registers are full.
  static constexpr int kPassesWithTargets = std::min(kPlan.passes, 2);
  static constexpr int kStacksPerPass = kPlan.gemm_warps / kPlan.splits;
  using Accumulators = float[kWays][kStack][4];
  using Targets = SumTarget[kRuns];

 public:
  __device__ GemmWarp(const Group& group, int warp)
      : group_(group),
        warp_(warp),
        receiver_(group, warp, operand_row(),
                  warp % kPlan.splits * kPlan.chunks * kChunkBytes + threadIdx.x % 4 * 16),
        sender_{group},
        weights_(group, warp) {
    const int lower = threadIdx.x % 4, row_stride = kBackward ? kPlan.run_bytes : kPlan.sums_stride;
    to_upper_ =
        ptx::kept(upper_row(lower) < kPlan.rows ? (upper_row(lower) - lower) * row_stride : 0);
#pragma unroll
    for (int pass = 0; pass < kPassesWithTargets; ++pass) {
      find_targets(targets_[pass], pass, threadIdx.x % 32);
#pragma unroll
      for (SumTarget& target : targets_[pass]) {
        target.offset = ptx::kept(target.offset);
        if (kBackward && kPlan.scope == Scope::kCluster) target.block = ptx::kept(target.block);
      }
    }
  }

  __device__ __forceinline__ void run(int steps) const {
#pragma unroll 1
    for (GemmTurn turn; steps > turn.round; turn = turn.next()) {
      const uint32_t operand = ptx::settled(receiver_.address(turn));
      const uint32_t buffer = ptx::settled(sender_.buffer(turn));
      // ptxas would work these out after the barrier, where a lone tile has to wait for them.
      if (kBackward && kPlan.scope == Scope::kCluster && kPlan.tiles == 1) {
        const float addresses[] = {__uint_as_float(operand), __uint_as_float(buffer)};
        ptx::finish_before_barrier(addresses, group_.problem.steps >> 31);
      }
      receiver_.wait(turn);
#pragma unroll
      for (int pass = 0; pass < kPlan.passes; ++pass) {
        Accumulators acc = {};
        multiply(acc, pass, operand);
        if (pass < kPassesWithTargets) {
          send(acc, pass, targets_[pass], buffer, turn);
        } else {
          Targets targets;
          find_targets(targets, pass, ptx::settled(threadIdx.x % 32));
          send(acc, pass, targets, buffer, turn);
        }
      }
      sender_.commit(turn);
    }
    receiver_.finish();
  }

 private:
  // Columns of the MMA beyond the tile repeat one of its rows.
  __device__ static int operand_row() {
    const int column = threadIdx.x % 32 / 4,
              wanted = column % 2 ? upper_row(column / 2) : column / 2;
    return wanted < kPlan.rows ? wanted : min(column / 2, kPlan.rows - 1);
  }

  __device__ void find_targets(Targets& targets, int pass, uint32_t lane) const {
    constexpr StackOrder kOrder(kStack, sizeof(Sum));
    const uint32_t row = lane % 4, split = warp_ % kPlan.splits;
    const uint32_t first = (pass * kStacksPerPass + warp_ / kPlan.splits) * 16 * kStack;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t position = first + kOrder.position(lane / 4, run * kOrder.longest);
      const bool real = position < kPlan.m && row < kPlan.rows;
      const uint32_t rank = kBackward ? position / kPlan.units : 0;
      const uint32_t at = (position - rank * kPlan.units) * sizeof(Sum),
                     within = at % kPlan.run_bytes;
      const int offset = kBackward ? (group_.rank * kPlan.splits + split) * kPlan.sums_stride +
                                         (at - within) * kPlan.rows + row * kPlan.run_bytes + within
                                   : (split * kPlan.rows + row) * kPlan.sums_stride + at;
      targets[run] = sender_.target(real ? rank : 0, real ? offset : -1);
    }
  }

  __device__ __forceinline__ void multiply(Accumulators& acc, int pass, uint32_t operand) const {
#pragma unroll
    for (int chunk = 0; chunk < kPlan.chunks; ++chunk) {
      const int slot = pass * kPlan.chunks + chunk;
      const uint4 b = receiver_.load(operand + chunk * Group::kChunkStride);
#pragma unroll
      for (int s = 0; s < kStack; ++s)
        Math::mma(acc[2 * chunk % kWays][s], weights_.fragment(slot, 2 * s), b.x, b.y);
#pragma unroll
      for (int s = 0; s < kStack; ++s)
        Math::mma(acc[(2 * chunk + 1) % kWays][s], weights_.fragment(slot, 2 * s + 1), b.z, b.w);
    }
  }

  // Sends a finished pass to the cells that own it, from run kRun on.
  template <int kRun = 0>
  __device__ __forceinline__ void send(const Accumulators& acc, int pass, const Targets& targets,
                                       uint32_t buffer, GemmTurn turn) const {
    constexpr StackOrder kOrder(kStack, sizeof(Sum));
    constexpr int kLength = kOrder.length(kRun), kStart = kRun * kOrder.longest;
    const bool all_real = kPlan.rows >= 4 && (pass + 1) * kStacksPerPass * 16 * kStack <= kPlan.m;
#pragma unroll
    for (int upper = 0; upper < (kPlan.rows > 4 ? 2 : 1); ++upper) {
      float sums[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const auto part = [&](int way) {
          return acc[way][(kStart + i) / 2][(kStart + i) % 2 * 2 + upper];
        };
        sums[i] = part(0);
        if constexpr (kWays > 1) sums[i] += part(1);
        if constexpr (kWays > 2) sums[i] += part(2) + part(3);
      }
      const bool real = (all_real || targets[kRun].offset >= 0) &&
                        (!upper || kPlan.rows == kTileRows || to_upper_);
      sender_.template send<Sum>(sums, upper ? buffer + to_upper_ : buffer, targets[kRun], turn,
                                 real);
    }
    if constexpr (kRun + 1 < kRuns) send<kRun + 1>(acc, pass, targets, buffer, turn);
  }

  const Group& group_;
  const uint32_t warp_;
  const OperandReceiver receiver_;
  const SumSender sender_;
  const WarpWeights<Group> weights_;
  Targets targets_[kPassesWithTargets];
  int to_upper_;  // from a lane's lower row of sums to its upper one, or 0 if the tile lacks that
};

}  // namespace seqops::rnn

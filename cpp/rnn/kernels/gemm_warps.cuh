// The GEMM warps of a persistent kernel. They hold the weights for the whole sequence, as the
// A operand of mma.sync, and multiply each tile's operand by them in turn. They know no cell.
#pragma once

#include "rnn/kernels/mailbox.cuh"
#include "rnn/kernels/pack_weights.cuh"

namespace seqops::rnn {

template <class Math, class BlockGroup, Holding kHeld>
class GemmWarp {
  static constexpr bool kBackward = BlockGroup::kBackward;
  static constexpr Scope kScope = BlockGroup::kScope;
  static constexpr bool kFetchesH = kScope == Scope::kGrid && !kBackward;
  static constexpr bool kPosts = kScope == Scope::kGrid && kBackward;
  static constexpr bool kSends = kScope == Scope::kCluster && kBackward;
  // Backward sums cross between blocks, so they travel in the compute type.
  using Sum = std::conditional_t<kBackward, typename Math::Element, float>;
  static constexpr int kStack = kHeld.stack, kRuns = StackOrder(kStack, sizeof(Sum)).runs();
  static constexpr int kFragments = 2 * kStack;  // of a slot
  static constexpr int kChunkStride = kBackward ? kChunkBytes : kTileRows * kChunkBytes;
  static constexpr int kWays = kHeld.ways(), kChains = kStack * kWays;

  // Where a run of sums goes. The offset is negative if it goes nowhere.
  struct Target {
    int offset;
    uint32_t block;  // the receiver's shared memory, in a cluster
  };

  // Where one turn's sums go. Targets count from `rows`, the places of a lane's two rows.
  struct Outlet {
    std::conditional_t<kPosts, char*, uint32_t> rows[2];
    int barrier, round;
  };

 public:
  __device__ GemmWarp(const BlockGroup& group, int warp)
      : group_(group), plan_(group.plan), warp_(warp) {
    const int lane = threadIdx.x % 32, slots = plan_.passes * plan_.chunks;
    const int64_t owner =
        (int64_t(group.layer) * plan_.blocks + group.rank) * plan_.gemm_warps + warp;
    const uint4* packed = reinterpret_cast<const uint4*>(group.problem.workspace) +
                          owner * slots * kFragments * 32 + lane;
    if constexpr (kHeld.spills) {
      spilled_ = ptx::kept(group.shared + plan_.spilled_start +
                           warp * plan_.spilled_slots() * kStack * kChunkWeightBytes + 16 * lane);
      for (int i = 0; i < plan_.spilled_slots() * kFragments; ++i) {
        ptx::cp_async(spilled_ + 512 * i, packed + 32 * (kHeld.slots() * kFragments + i));
      }
      ptx::cp_async_commit_group();
    }

    // Columns beyond the tile repeat one of its rows.
    const int column = lane / 4, wanted = column % 2 ? upper_row(column / 2) : column / 2;
    const int row = wanted < plan_.rows ? wanted : min(column / 2, plan_.rows - 1);
    const int k = warp % plan_.splits * plan_.chunks * kChunkBytes + lane % 4 * 16;
    if constexpr (kFetchesH) {
      const int row_bytes = plan_.blocks * plan_.units * int(sizeof(typename Math::Element));
      posted_ = ptx::kept(group.place_in_h(row, k));
      packets_ = ptx::kept(min(ceil_div(max(row_bytes - k, 0), kChunkBytes), plan_.chunks));
      operand_ = ptx::kept(group.shared + warp * plan_.chunks * kChunkStride + 16 * lane);
    } else {
      operand_ = ptx::kept(group.shared +
                           (kBackward ? row * plan_.operand_stride + k : group.place_in_h(row, k)));
    }
    const int row_stride = kBackward ? plan_.piece_bytes : plan_.sums_stride;
    to_upper_ = ptx::kept(
        upper_row(lane % 4) < plan_.rows ? (upper_row(lane % 4) - lane % 4) * row_stride : 0);
#pragma unroll
    for (int pass = 0; pass < kHeld.passes; ++pass) {
      find_targets(targets_[pass], pass);
#pragma unroll
      for (Target& target : targets_[pass])
        target = {ptx::kept(target.offset), kSends ? ptx::kept(target.block) : 0};
    }

#pragma unroll
    for (int i = 0; i < kHeld.slots() * kFragments; ++i) held_[i] = packed[32 * i];
    ptx::cp_async_wait_group<0>();
  }

  __device__ void run(int steps) const {
#pragma unroll 1
    for (int round = 0, tile = 0, turn = 0; round < steps; ++turn) {
      const bool last = tile + 1 == plan_.tiles;
      const int next_tile = last ? 0 : tile + 1, next_round = round + last;
      const uint32_t operand = ptx::settled(operand_ + group_.operand(kFetchesH ? 0 : tile) +
                                            group_.operand_copy(kFetchesH ? turn : round));
      const Outlet outlet = outlet_for(tile, round);
      if constexpr (kFetchesH) {
        const mailbox::Delivery h = delivery_of_h(tile, round, turn);
        const bool ahead = prefetches_h(plan_.tiles);
        group_.take_operand(tile);
        if (!ahead || turn == 0) h.start();
        if (ahead) delivery_of_h(next_tile, next_round, turn + 1).start();
        h.finish(round, ahead);
        __syncwarp();
      } else if constexpr (kScope == Scope::kCluster && !kBackward) {
        group_.await_crossing(tile, round);
      } else {
        group_.take_operand(tile);
      }
      multiply(operand, outlet);
      if constexpr (!kSends) group_.give_sums(tile);
      tile = next_tile, round = next_round;
    }
    if constexpr (kFetchesH) ptx::cp_async_wait_group<0>();
  }

 private:
  __device__ Outlet outlet_for(int tile, int round) const {
    const auto rows = [&](auto lower) {
      lower = ptx::settled(lower);
      return Outlet{{lower, lower + to_upper_}, group_.barrier_offset(tile, round), round};
    };
    if constexpr (kPosts) {
      return rows(group_.mailbox(tile, round));
    } else {
      return rows((kSends ? 0 : group_.shared) + group_.sums(tile) + group_.sums_copy(round));
    }
  }

  // A spilled pass calls this at every step, so it does not divide.
  __device__ void find_targets(Target (&targets)[kRuns], int pass) const {
    constexpr StackOrder kOrder(kStack, sizeof(Sum));
    const int lane = threadIdx.x % 32, row = lane % 4, split = warp_ & plan_.splits - 1;
    const int first = (pass * plan_.gemm_warps + warp_ >> __popc(plan_.splits - 1)) * 16 * kStack;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int position = first + kOrder.position(lane / 4, run * kOrder.longest);
      const int rank = kBackward ? __umulhi(position, plan_.per_unit) : 0;
      const int at = (position - rank * plan_.units) * int(sizeof(Sum)),
                within = at & (plan_.piece_bytes - 1);
      int offset = kBackward ? (group_.rank * plan_.splits + split) * plan_.sums_stride +
                                   (at - within) * plan_.rows + row * plan_.piece_bytes + within
                             : (split * plan_.rows + row) * plan_.sums_stride + at;
      if (kScope == Scope::kGrid) offset += rank * plan_.sums_bytes;
      const bool real = position < plan_.m && row < plan_.rows;
      targets[run] = {real ? offset : -1, kSends ? ptx::mapa(group_.shared, real ? rank : 0) : 0};
    }
  }

  // Each lane brings just the packets that it will multiply, so no barrier is needed.
  __device__ mailbox::Delivery delivery_of_h(int tile, int round, int turn) const {
    return {operand_ + group_.operand(0) + group_.operand_copy(turn),
            ptx::settled(group_.mailbox(tile, round) + posted_), kChunkStride,
            kHeld.spills ? packets_ : min(packets_, kHeld.chunks)};
  }

  // `weights(i)` gives the slot's fragment i.
  template <class Weights>
  __device__ static void add_chunk(float (&acc)[kChains][4], Weights weights, uint32_t operand,
                                   int way = 0) {
    uint4 b = ptx::load_shared<uint4>(operand);
    if (kFetchesH) b.x &= ~1u;
#pragma unroll
    for (int s = 0; s < kStack; ++s) Math::mma(acc[way * kStack + s], weights(2 * s), b.x, b.y);
#pragma unroll
    for (int s = 0; s < kStack; ++s)
      Math::mma(acc[(way + 1) % kWays * kStack + s], weights(2 * s + 1), b.z, b.w);
  }

  __device__ void multiply(uint32_t operand, const Outlet& outlet) const {
    uint32_t spilled = kHeld.spills ? spilled_ : 0;
    const auto add_spilled = [&](float (&acc)[kChains][4], int chunk) {
#pragma unroll 1
      for (; chunk < plan_.chunks; ++chunk, spilled += 512 * kFragments) {
        add_chunk(
            acc, [&](int i) { return ptx::load_shared<uint4>(spilled + 512 * i); },
            operand + chunk * kChunkStride);
      }
    };
#pragma unroll
    for (int pass = 0; pass < kHeld.passes; ++pass) {
      float acc[kChains][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kHeld.chunks; ++chunk) {
        add_chunk(
            acc, [&](int i) { return held_[(pass * kHeld.chunks + chunk) * kFragments + i]; },
            operand + chunk * kChunkStride, 2 * chunk % kWays);
      }
      if constexpr (kHeld.spills) add_spilled(acc, kHeld.chunks);
      emit(acc, targets_[pass], outlet);
    }
    if constexpr (kHeld.spills) {
#pragma unroll 1
      for (int pass = kHeld.passes; pass < plan_.passes; ++pass) {
        Target targets[kRuns];
        find_targets(targets, pass);
        float acc[kChains][4] = {};
        add_spilled(acc, 0);
        emit(acc, targets, outlet);
      }
    }
  }

  // Sends a finished pass to the cells that own it, from run kRun on.
  template <int kRun = 0>
  __device__ void emit(const float (&acc)[kChains][4], const Target (&targets)[kRuns],
                       const Outlet& outlet) const {
    constexpr StackOrder kOrder(kStack, sizeof(Sum));
    constexpr int kLength = kOrder.length(kRun), kStart = kRun * kOrder.longest;
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      float values[kLength];
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        const auto part = [&](int way) {
          return acc[way * kStack + (kStart + i) / 2][(kStart + i) % 2 * 2 + upper];
        };
        values[i] = part(0);
        if constexpr (kWays > 1) values[i] += part(1);
        if constexpr (kWays > 2) values[i] += part(2) + part(3);
      }
      const Target target = targets[kRun];
      const bool real = target.offset >= 0 && (!upper || to_upper_);
      if constexpr (kPosts) values[0] = mailbox::spare_a_bit<Sum>(values[0]);
      const auto sums = Pack<Sum, kLength>::of(values);
      const auto to = outlet.rows[upper] + target.offset;
      if constexpr (kPosts) {
        if (real) mailbox::post(to, sums, outlet.round);
      } else if constexpr (kSends) {
        if (real) ptx::st_async(target.block + to, sums.words, target.block + outlet.barrier);
      } else {
        if (real) ptx::store_shared(to, sums);
      }
    }
    if constexpr (kRun + 1 < kRuns) emit<kRun + 1>(acc, targets, outlet);
  }

  const BlockGroup& group_;
  const Plan& plan_;
  const int warp_;
  uint4 held_[kHeld.slots() * kFragments];
  Target targets_[kHeld.passes][kRuns];
  uint32_t operand_, spilled_;
  int to_upper_;
  int posted_, packets_;  // a lane's first packet in a mailbox, and how many it has
};

}  // namespace seqops::rnn

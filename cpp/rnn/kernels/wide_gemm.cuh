// The GEMM of the wide kernel: two warps that fill its rings by TMA, and the warpgroups that
// multiply. None of them knows the cell.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "rnn/kernels/wide_block.cuh"

namespace seqops::rnn {

// A place in the ring, and in the order of a turn's stages. Of a block's K the first stages are
// held, and they take turns with the others.
template <class Block>
struct StageCursor {
  static constexpr WidePlan kPlan = Block::kPlan;
  int slot = 0, parity = 0, weight_slot = 0;
  int held, streamed, due;  // how many of each kind came before, and a remainder

  // Calls `visit()` at each stage of a turn.
  template <int kUnrolled, class Visit>
  __device__ __forceinline__ void each_stage(Visit visit) {
    held = streamed = due = 0;
#pragma unroll(kUnrolled)
    for (int index = 0; index < kPlan.stages; ++index) {
      visit();
      if (++slot == kPlan.slots) slot = 0, parity ^= 1;
      if (is_held()) {
        ++held, due -= kPlan.streamed_stages();
      } else {
        ++streamed, due += kPlan.held_stages;
        if (++weight_slot == kPlan.weight_slots()) weight_slot = 0;
      }
    }
  }

  __device__ bool is_held() const {
    return !Block::kStreams || (kPlan.held_stages > 0 && due >= kPlan.streamed_stages());
  }
  // Every other turn goes backwards, and so starts with the weights that are still in L2.
  __device__ int streamed_index(int turns_before) const {
    return turns_before & 1 ? kPlan.streamed_stages() - 1 - streamed : streamed;
  }
  // From the start of the weights in shared memory.
  __device__ int weights_offset() const {
    return (is_held() ? kPlan.weight_slots() + held : weight_slot) * kPlan.weight_bytes();
  }
};

// A batch's operand is complete once every block of the row group has announced it. By then they
// have all read the operand before it too, so two copies are enough.
template <class Block>
__device__ void fill_operands(const Block& block) {
  constexpr WidePlan kPlan = Block::kPlan;
  constexpr int64_t kStride = int64_t(kPlan.all_rows()) * kLineBytes;
  StageCursor<Block> at;
  for (int round = 1, steps = block.steps(); round <= steps; ++round) {
#pragma unroll 1
    for (uint32_t turn = 0; turn < kPlan.turns; ++turn) {
      const char* from = block.operand(round) + block.split * kPlan.stages * kStride +
                         int64_t(block.first_row(turn)) * kLineBytes;
      if (turn % kPlan.batch_turns() == 0) {
        ptx::await_counter(block.counter(turn / kPlan.batch_turns()),
                           round * uint32_t(kPlan.column_tiles * kPlan.splits));
        ptx::fence_proxy_async_global();
      }
      at.template each_stage<1>([&] {
        const int stage = at.is_held()
                              ? at.held
                              : kPlan.held_stages + at.streamed_index(round * kPlan.turns + turn);
        ptx::mbarrier_wait(block.slot_freed(at.slot), at.parity ^ 1);
        ptx::cp_async_bulk(block.shared + at.slot * kPlan.operand_bytes(), from + stage * kStride,
                           kPlan.operand_bytes(), block.slot_filled(at.slot));
      });
    }
  }
}

// The weights wait for no other block, so the ring is full of them by the time that the operand
// comes.
template <class Block>
__device__ void fill_weights(const Block& block) {
  constexpr WidePlan kPlan = Block::kPlan;
  constexpr int kPartBytes = kPlan.weight_bytes() / kPlan.sharers;
  const char* weights = block.streamed_weights() + block.sharer * kPartBytes;
  const uint32_t ring = block.shared + kPlan.weights_start() + block.sharer * kPartBytes;
  StageCursor<Block> at;
  for (int round = 1, steps = block.steps(); round <= steps; ++round) {
#pragma unroll 1
    for (int turn = 0; turn < kPlan.turns; ++turn) {
      at.template each_stage<1>([&] {
        const uint32_t filled = block.slot_filled(at.slot), to = ring + at.weights_offset();
        const char* from =
            weights + at.streamed_index(round * kPlan.turns + turn) * kPlan.weight_bytes();
        ptx::mbarrier_wait(block.slot_freed(at.slot), at.parity ^ 1);
        if (at.is_held()) {
          if (ptx::elect()) ptx::mbarrier_arrive(filled);
        } else if constexpr (Block::kPlan.sharers == 1) {
          ptx::cp_async_bulk(to, from, kPlan.weight_bytes(), filled);
        } else if (ptx::elect()) {
          ptx::mbarrier_arrive_expect_tx(filled, kPlan.weight_bytes());
          ptx::multicast(block.sharers(), to, from, kPartBytes, filled);
        }
        __syncwarp();
        // Without this, a sharer could free a held stage's slot twice before this block does once.
        block.arrive_at_other_sharers(filled);
      });
    }
  }
}

template <class Block>
class GemmWarpgroup {
  static constexpr WidePlan kPlan = Block::kPlan;
  using Sum = typename Block::Sum;
  static constexpr int kSumBytes = sizeof(Sum);
  using Accumulators = float[kPlan.columns / 8][4];

 public:
  __device__ GemmWarpgroup(const Block& block, int group) : block_(block), group_(group) {}

  __device__ __forceinline__ void run() {
    int parity = group_ < kPlan.sums_copies;  // the first tile of each copy finds it free
    for (int round = 0, steps = block_.steps(); round <= steps; ++round) {
#pragma unroll 1
      for (int turn = 0; turn < kPlan.turns; ++turn, parity ^= 1) {
        Accumulators acc = {};
        if (round > 0) multiply(acc);
        ptx::mbarrier_wait(block_.sums_freed(group_), parity);
        send(acc);
      }
    }
  }

 private:
  // A stage's slot is freed while the next stage is multiplied.
  __device__ __forceinline__ void multiply(Accumulators& acc) {
    const uint64_t operands =
        ptx::matrix_descriptor(block_.shared + group_ * kPlan.rows * kLineBytes, 16);
    const uint64_t weights = ptx::matrix_descriptor(block_.shared + kPlan.weights_start(), 16);
    int last_slot = -1;
    ptx::compute_now(acc);
    at_.template each_stage<(Block::kStreams || kPlan.stages > 12 ? 2 : kPlan.stages)>([&] {
      ptx::mbarrier_wait(block_.slot_filled(at_.slot), at_.parity);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kLineBytes; k += 32) {
        ptx::wgmma<typename Block::Element, 0, 0>(
            acc, ptx::moved(operands, at_.slot * kPlan.operand_bytes() + k),
            ptx::moved(weights, at_.weights_offset() + k));
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (at_.held + at_.streamed > 0) free_slot(last_slot);
      last_slot = at_.slot;
    });
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(acc);
    free_slot(last_slot);
  }

  __device__ __forceinline__ void free_slot(int slot) const {
    ptx::mbarrier_arrive_as_warp(block_.slot_freed(slot));
    block_.arrive_at_other_sharers(block_.slot_freed(slot));
  }

  // Each of the thread's two rows goes to the split whose cells own it.
  __device__ __forceinline__ void send(const Accumulators& acc) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Kept out of the loop, these addresses would take registers from the accumulators.
      const uint32_t thread = ptx::settled(threadIdx.x);
      const uint32_t row = thread / 32 % 4 * 16 + half * 8 + thread % 32 / 4;
      const uint32_t owner = row / kPlan.own_rows();
      const uint32_t to =
          block_.sums(group_) +
          (block_.split * kPlan.own_rows() + row % kPlan.own_rows()) * kPlan.sums_stride();
      if (owner == block_.split) {
        each_run<0>(acc, half, to, thread % 4,
                    [](uint32_t at, const auto& run) { ptx::store_shared(at, run); });
      } else if (kPlan.splits > 1 && owner < kPlan.splits) {
        const uint32_t rank = block_.rank_of_split(owner);
        const uint32_t filled = ptx::mapa(block_.sums_filled(group_), rank);
        each_run<0>(acc, half, ptx::mapa(to, rank), thread % 4,
                    [&](uint32_t at, const auto& run) { ptx::st_async(at, run.words, filled); });
      }
    }
    ptx::mbarrier_arrive_as_warp(block_.sums_filled(group_));
  }

  template <int kColumn, class Store>
  __device__ __forceinline__ static void each_run(const Accumulators& acc, int half, uint32_t row,
                                                  uint32_t quad_lane, Store store) {
    constexpr int kRun = Block::run_at(kColumn);
    float sums[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = acc[kColumn / 8 + i / 2][2 * half + i % 2];
    store(row + quad_lane * kRun * kSumBytes + kColumn * kSumBytes, Pack<Sum, kRun>::of(sums));
    if constexpr (kColumn + 4 * kRun < kPlan.columns)
      each_run<kColumn + 4 * kRun>(acc, half, row, quad_lane, store);
  }

  const Block& block_;
  const int group_;
  StageCursor<Block> at_;
};

}  // namespace seqops::rnn

// What the warps of a wide kernel's block share: its place in the plan, its buffers and barriers.
//
// Round 0 has no GEMM, and makes the first operand. Each later round multiplies the operand that
// the round before made, so T steps take T + 1 rounds.
#pragma once

#include "rnn/kernels/pair.cuh"
#include "rnn/kernels/stages.cuh"
#include "rnn/kernels/wide_plan.h"

namespace seqops::rnn {

extern __shared__ __align__(1024) char wide_shared[];

// `Config` is what the launcher writes for one kernel.
template <class Config>
struct WideBlock : Config {
  using Config::kBackward, Config::kPlan;
  using Element = typename Config::Math::Element;
  // Backward sums travel in the compute type, as in the other kernels.
  using Sum = std::conditional_t<kBackward, Element, float>;
  static constexpr bool kStreams = kPlan.held_stages < kPlan.stages;

  const Problem& problem;
  const int layers;  // of this launch
  int split, sharer, column_tile, row_group, layer_in_launch, layer;
  uint32_t shared;  // the address of wide_shared

  __device__ WideBlock(const Problem& p, const WideArguments& arguments)
      : problem(p), layers(arguments.layers) {
    Digits digits{blockIdx.x};
    split = digits.take(kPlan.splits), sharer = digits.take(kPlan.sharers);
    column_tile = digits.take(kPlan.column_tiles);
    row_group = sharer + kPlan.sharers * digits.take(kPlan.row_groups / kPlan.sharers);
    layer_in_launch = digits.rest;
    layer = arguments.first_layer + layer_in_launch;
    shared = ptx::shared_address(wide_shared);
  }

  // Ranks in the cluster: of a split in this row group, and of this split in the other row groups.
  __device__ int rank_of_split(int which) const { return sharer * kPlan.splits + which; }
  __device__ int rank_of_other_sharer(uint32_t which) const {
    return (sharer + 1 + which) % kPlan.sharers * kPlan.splits + split;
  }
  // A bit for the rank of this split in each row group.
  __device__ uint16_t sharers() const {
    return ((1 << kPlan.cluster()) - 1) / ((1 << kPlan.splits) - 1) << split;
  }
  // A whole warp calls this, which arrives once at that barrier in each of the other sharers.
  __device__ void arrive_at_other_sharers(uint32_t barrier) const {
    const int lane = threadIdx.x % 32;
    if constexpr (kPlan.sharers > 1)
      ptx::mbarrier_arrive_at(ptx::mapa(barrier, rank_of_other_sharer(lane)),
                              lane < kPlan.sharers - 1);
  }

  __device__ int steps() const { return longest_row(problem, layer, 0, problem.rows); }

  __device__ int first_row(int turn) const {
    return (turn * kPlan.row_groups + row_group) * kPlan.turn_rows();
  }

  // Counts the blocks whose cells have written their part of this batch's operand.
  __device__ uint32_t* counter(int batch) const {
    const int index = (layer_in_launch * kPlan.batches() + batch) * kPlan.row_groups + row_group;
    return reinterpret_cast<uint32_t*>(problem.workspace + int64_t(index) * kCounterBytes);
  }
  __device__ char* operand(int round) const {
    return problem.workspace + layers * kPlan.counters_bytes() +
           (2 * layer_in_launch + (round & 1)) * kPlan.copy_bytes();
  }
  __device__ char* streamed_weights() const {
    const int64_t index =
        (layer_in_launch * kPlan.column_tiles + column_tile) * kPlan.splits + split;
    return problem.workspace + layers * (kPlan.counters_bytes() + 2 * kPlan.copy_bytes()) +
           index * kPlan.streamed_stages() * kPlan.weight_bytes();
  }

  // The barriers. A slot of the ring is filled and freed.
  __device__ uint32_t slot_filled(int slot) const { return barrier(2 * slot); }
  __device__ uint32_t slot_freed(int slot) const { return barrier(2 * slot + 1); }
  // So are the sums: filled by every split, and freed for the GEMM warpgroup that uses them next.
  __device__ uint32_t sums_filled(int group) const {
    return barrier(2 * kMaxWideSlots + group % kPlan.sums_copies);
  }
  __device__ uint32_t sums_freed(int group) const { return barrier(2 * kMaxWideSlots + 2 + group); }
  // The cells have written a batch's operand, and it has been announced to the other blocks.
  __device__ uint32_t written(int batch) const { return sums_freed(2) + 8 * batch; }
  __device__ uint32_t announced() const { return written(kMaxAnnouncements); }

  __device__ uint32_t sums(int group) const {
    return shared + kPlan.sums_start() +
           group % kPlan.sums_copies * kPlan.rows * kPlan.sums_stride();
  }
  // What comes from the other splits is counted in bytes.
  __device__ void expect_sums(int group) const {
    constexpr int kRows = kPlan.rows - kPlan.own_rows();
    ptx::mbarrier_arrive_expect_tx(sums_filled(group), kRows * kPlan.columns * sizeof(Sum));
  }

  // One thread calls this.
  __device__ void set_up_barriers() const {
    constexpr int kGroup = 4 * ptx::kWarpArrivals, kCells = kPlan.cell_groups * kGroup;
    for (int slot = 0; slot < kPlan.slots; ++slot) {
      ptx::mbarrier_init(slot_filled(slot), 1 + kStreams * kPlan.sharers);
      ptx::mbarrier_init(slot_freed(slot), kPlan.gemm_groups * (kGroup + 4 * (kPlan.sharers - 1)));
    }
    for (int copy = 0; copy < kPlan.sums_copies; ++copy)
      ptx::mbarrier_init(sums_filled(copy), 1 + kGroup), expect_sums(copy);
    for (int group = 0; group < kPlan.gemm_groups; ++group)
      ptx::mbarrier_init(sums_freed(group), (kPlan.splits - 1) * 4 * kPlan.cell_groups + kCells);
    for (int batch = 0; batch < kPlan.batches(); ++batch) {
      const int turns = min(kPlan.turns - batch * kPlan.batch_turns(), kPlan.batch_turns());
      ptx::mbarrier_init(written(batch), turns * kPlan.gemm_groups * kCells);
    }
    ptx::mbarrier_init(announced(), 1);
  }

  // A GEMM thread sends its sums for a row in runs of 16 bytes, and of 8 where those do not fit.
  static constexpr int run_at(int column) {
    return column < kPlan.columns / 32 * 32 ? kWide<Sum> : 4;
  }

 private:
  __device__ uint32_t barrier(int index) const {
    return shared + kPlan.barriers_start() + 8 * index;
  }
};

}  // namespace seqops::rnn

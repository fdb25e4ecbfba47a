// The two warps of a fused kernel that move all its sequences, by TMA.
#pragma once

#include "rnn/kernels/fused_block.cuh"
#include "rnn/kernels/progress.cuh"

namespace seqops::rnn {

// Calls `copy(map, origin, offset)` for each panel of the sequences in kSet, at `time`. The offset
// is the panel's in a buffer of that set.
template <int kSet, class Block, class Copy>
__device__ __forceinline__ void each_panel(const Block& block, const RowTile& tile, int time,
                                           Copy copy) {
  for_each_index<kSequences>([&]<int kSequence>(Index<kSequence>) {
    constexpr FusedPlan kPlan = Block::kPlan;
    constexpr int kPanels = (kSet >> kSequence & 1) * kPlan.panels(kSequence);
    constexpr int kStart = kPlan.offset(kSet, kSequence), kWays = Block::kDirections;
    // Both directions and all blocks read the same x.
    const int part = kSequence == kXSequence ? time : time * kWays + block.layer % kWays;
    const int first = kSequence == kXSequence ? 0 : block.rank * kPanels;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = (first + panel) * (kLineBytes / kPlan.element_bytes);
      copy(block.arguments.sequences[kSequence],
           PanelOrigin{block.layer / kWays, tile.first_row, part, column},
           kStart + panel * kPlan.panel_bytes());
    }
  });
}

// Calls `visit(tile, round, step)` for each round, and `finish(tile)` after a tile's last. The
// round without a step gets -1.
template <class Block, class Visit, class Finish>
__device__ __forceinline__ void each_fused_round(const Block& block, Visit visit, Finish finish) {
  uint32_t round = 0;
  block.each_tile([&](const RowTile& tile) {
#pragma unroll 1
    for (int done = 0; done <= tile.steps; ++done, ++round)
      visit(tile, round, Block::kBackward ? tile.steps - 1 - done : done - 1);
    finish(tile);
  });
}

template <class Block>
__device__ __forceinline__ void load_stages(const Block& block) {
  const auto load = [&](const RowTile& tile, uint32_t round, int step) {
    constexpr FusedPlan kPlan = Block::kPlan;
    constexpr int kLoaded = kPlan.loaded(), kBytes = kPlan.offset(kLoaded);
    static_assert(kPlan.stages < ptx::Signal::kBarriers);
    // Backward, a stage is stored from, and is the operand of the next round's GEMM.
    block.written().wait(round - kPlan.stages + kPlan.backward);
    if (kPlan.backward) block.stored().wait(round - kPlan.stages);
    if (ptx::elect()) {
      const uint32_t barrier = block.loaded().barrier(round);
      ptx::mbarrier_arrive_expect_tx(barrier, step < 0 ? 0 : kBytes);
      const auto copy = [&](const TensorMap& map, PanelOrigin origin, int offset) {
        ptx::load_panel(block.stage(round) + offset, map, origin, barrier);
      };
      if (step >= 0) each_panel<kLoaded>(block, tile, tile.time(step), copy);
      if (kPlan.backward && kPlan.blocks > 1)
        ptx::mbarrier_arrive_expect_tx(block.exchanged().barrier(round), kPlan.exchange_bytes());
    }
    __syncwarp();
  };
  each_fused_round(block, load, [](const RowTile&) {});
}

// Gives the block's part of h to the rest of its cluster.
template <class Block>
__device__ __forceinline__ void share_h(const Block& block, uint32_t round) {
  constexpr FusedPlan kPlan = Block::kPlan;
  constexpr int kBytes = kPlan.exchange_bytes() / kPlan.blocks;
  const uint32_t barrier = block.exchanged().barrier(round);
#pragma unroll
  for (uint32_t other = 1; other < kPlan.blocks; ++other) {
    ptx::copy_to_block((block.rank + other) % kPlan.blocks,
                       block.exchange(round) + block.rank * kBytes, kBytes, barrier);
  }
  ptx::mbarrier_arrive_expect_tx(barrier, (kPlan.blocks - 1) * kBytes);
}

// Lane 0 starts every store, since only that thread can wait for them.
template <class Block>
__device__ __forceinline__ void store_stages(const Block& block) {
  constexpr int kStored = Block::kPlan.stored();
  const Problem& p = block.problem;
  const auto store = [&](const RowTile& tile, uint32_t round, int step) {
    block.written().wait(round);
    if (threadIdx.x % 32 == 0) {
      if constexpr (Block::kPlan.blocks > 1 && !Block::kBackward) share_h(block, round);
      const auto copy = [&](const TensorMap& map, PanelOrigin origin, int offset) {
        ptx::store_panel(map, origin, block.output_stage(round) + offset);
      };
      if (step >= 0) each_panel<kStored>(block, tile, tile.time(step), copy);
      ptx::await_read_panels();
      ptx::mbarrier_arrive(block.stored().barrier(round));
    }
    __syncwarp();
    if (p.progress.counters && step > 0 && (p.steps - step) % p.progress.chunk_steps == 0)
      ptx::await_written_panels(), announce_chunk(p, p.steps - step);
  };
  // In the padding, what XLA reads is zero.
  const auto pad = [&](const RowTile& tile) {
    constexpr int kRead = Block::kBackward ? ~0 : 1 << kYSequence | 1 << kHPrevSequence;
    if (p.lengths && threadIdx.x % 32 == 0) {
      const auto copy = [&](const TensorMap& map, PanelOrigin origin, int) {
        ptx::store_panel(map, origin, block.shared + Block::kPlan.zeros_start());
      };
#pragma unroll 1
      for (int time = tile.steps; time < p.steps; ++time)
        each_panel<kStored & kRead>(block, tile, time, copy);
      ptx::await_read_panels();
    }
    __syncwarp();
  };
  each_fused_round(block, store, pad);
}

}  // namespace seqops::rnn

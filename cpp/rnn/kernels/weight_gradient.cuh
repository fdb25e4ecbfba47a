// The weights' gradients of a small layer on Hopper. With so few sums for so many rows and steps,
// the time goes to reading the factors, which these kernels do once. docs/kernels.md explains how
// they overlap the backward pass.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "rnn/kernels/weight_gradient_plan.h"

namespace seqops::rnn {

extern __shared__ __align__(1024) char gradient_shared[];

template <int kLeft, int kRight>
struct GradientBlock {
  static constexpr GradientTile kTile{kLeft, kRight};
  const GradientArguments& arguments;
  const uint32_t shared = ptx::shared_address(gradient_shared);
  const ptx::Signal loaded{shared + kTile.stages() * kTile.stage_bytes()};
  const ptx::Signal freed{loaded.first + ptx::Signal::kBytes};
  int first_left, first_right, layer, split;
  bool is_early;
  // Splits take the rounds in turn, so that all blocks read near each other.
  int first_round, stride, rounds;
  int known_steps = 0;  // that the backward pass has stored

  // The early splits come first, as the first blocks get the idle multiprocessors.
  __device__ explicit GradientBlock(const GradientArguments& given) : arguments(given) {
    const GradientSchedule& all = given.schedule;
    Digits digits{blockIdx.x};
    first_left = kLeft * digits.take(ceil_div(given.shape.left_panels(), kLeft));
    first_right = kRight * digits.take(ceil_div(given.shape.right_panels(), kRight));
    layer = digits.take(given.shape.layers()), split = digits.rest;
    is_early = split < all.early_splits;
    first_round = is_early ? split : all.early_rounds + split - all.early_splits;
    stride = is_early ? all.early_splits : all.late_splits();
    rounds = ceil_div((is_early ? all.early_rounds : all.rounds()) - first_round, stride);
  }

  __device__ uint32_t panel(uint32_t round, int index) const {
    return shared + round % kTile.stages() * kTile.stage_bytes() + index * kSquarePanelBytes;
  }

  // A whole warp calls this, for the block's own round. What a panel has beyond its array's own
  // columns reaches only sums that nobody reads.
  __device__ __forceinline__ void load(int round) {
    const GradientShape& shape = arguments.shape;
    const GradientSchedule& all = arguments.schedule;
    const int instance = layer / shape.directions, direction = layer % shape.directions;
    const uint32_t index = first_round + round * stride;
    const int row = index % all.row_rounds() * all.panel_rows();
    const int done = index / all.row_rounds() * all.panel_steps;
    await_steps(done);
    // Without early splits the order is free, and both directions read x together.
    const bool ascends = all.early_splits == 0 || arguments.reverse || direction == 1;
    const int time = ascends ? done : all.steps - done - all.panel_steps;
    freed.wait(round - kTile.stages());
    if (ptx::elect()) copy_panels(round, instance, direction, row, time);
    __syncwarp();
  }

  __device__ __forceinline__ void copy_panels(int round, int instance, int direction, int row,
                                              int time) const {
    const GradientShape& shape = arguments.shape;
    ptx::mbarrier_arrive_expect_tx(loaded.barrier(round), kTile.stage_bytes());
    const auto copy = [&](int place, const TensorMap& map, int first_column, int number) {
      ptx::load_panel(panel(round, place), map,
                      {instance, row, time, first_column + number * kPanelSide},
                      loaded.barrier(round));
    };
    const int unit = direction * shape.units;
#pragma unroll
    for (int i = 0; i < kLeft; ++i) {
      const int of_h = first_left + i - shape.input_panels();
      of_h < 0 ? copy(i, arguments.x, 0, first_left + i) : copy(i, arguments.h_prev, unit, of_h);
    }
#pragma unroll
    for (int i = 0; i < kRight; ++i) {
      const int of_extra = first_right + i - shape.gate_panels();
      of_extra < 0 || !shape.has_extra
          ? copy(kLeft + i, arguments.d_gates, unit * shape.gates, first_right + i)
          : copy(kLeft + i, arguments.d_extra, unit, of_extra);
    }
  }

  // Until the backward pass has stored more than `done` steps.
  __device__ void await_steps(int done) {
    if (!is_early || done < known_steps) return;
    const Progress& progress = arguments.progress;
    const int chunk = done / progress.chunk_steps;
    ptx::await_counter(progress.counters + chunk, progress.announcers);
    ptx::fence_proxy_async_global();
    known_steps = (chunk + 1) * progress.chunk_steps;
  }

  __device__ __forceinline__ void store(const float (&acc)[8 * kRight][4], int group) const {
    const GradientShape& shape = arguments.shape;
    if (first_left + group >= shape.left_panels()) return;
    const int width = shape.width(), lane = threadIdx.x % 32;
    const int row = (first_left + group) * kPanelSide + threadIdx.x / 32 % 4 * 16 + lane / 4;
    float* to = arguments.partial_sums + split * shape.split_floats() +
                int64_t(layer) * shape.layer_floats() + row * width + first_right * kPanelSide +
                lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16 * kRight; ++i) {
      if (first_right + i / 16 < shape.right_panels())
        Pack<float, 2>::of(acc[i / 2] + i % 2 * 2).store(to + i % 2 * 8 * width + i / 2 * 8);
    }
  }
};

// The last warp loads.
template <class Element, int kLeft, int kRight>
__global__ __launch_bounds__(gradient_threads(kLeft), 1) void multiply_gradients(
    const __grid_constant__ GradientArguments arguments) {
  using Block = GradientBlock<kLeft, kRight>;
  Block block(arguments);
  if (threadIdx.x == 0) block.loaded.set_up(1), block.freed.set_up(4 * kLeft * ptx::kWarpArrivals);
  ptx::fence_proxy_async_shared();
  __syncthreads();
  if (!block.is_early) ptx::await_previous_kernel();
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == 4 * kLeft) {
#pragma unroll 1
    for (int round = 0; round < block.rounds; ++round) block.load(round);
    return;
  }

  float acc[8 * kRight][4] = {};
  ptx::compute_now(acc);
#pragma unroll 1
  for (int round = 0; round < block.rounds; ++round) {
    const uint64_t left = ptx::matrix_descriptor(block.panel(round, warp / 4), kSquarePanelBytes);
    const uint64_t right = ptx::matrix_descriptor(block.panel(round, kLeft), kSquarePanelBytes);
    block.loaded.wait(round);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSquarePanelBytes; k += 16 * kLineBytes)
      ptx::wgmma<Element, 1, 1>(acc, ptx::moved(left, k), ptx::moved(right, k));
    ptx::wgmma_commit_group();
    // The stage before is freed while this one is multiplied.
    ptx::wgmma_wait_group<1>();
    if (round > 0) ptx::mbarrier_arrive_as_warp(block.freed.barrier(round - 1));
  }
  ptx::wgmma_wait_group<0>();
  ptx::compute_now(acc);
  block.store(acc, warp / 4);
}

// Adds up the splits in a fixed order, and puts each sum where the weights have it. Without the
// bound of one block, ptxas would save registers by waiting for each load in turn.
template <class Result>
__global__ __launch_bounds__(kSummingThreads, 1) void sum_gradients(
    const __grid_constant__ SummingArguments arguments) {
  const GradientShape& shape = arguments.shape;
  Digits digits{blockIdx.x};
  const uint32_t thread = digits.take(arguments.layer_blocks()) * kSummingThreads + threadIdx.x;
  const uint32_t ways = arguments.ways(), at = thread / ways * 4;
  const int64_t layer = digits.rest;
  const int h_row = at / shape.width() - shape.input_panels() * kPanelSide;
  const int row = h_row < 0 ? at / shape.width() : h_row,
            rows = h_row < 0 ? shape.inputs : shape.units;

  float sums[4] = {};
  const uint32_t split_floats = shape.split_floats();  // the workspace is small
  const float* from = arguments.partial_sums + layer * shape.layer_floats() + at;
#pragma unroll 1
  for (int first = thread % ways; first < arguments.splits; first += kSplitsAtOnce * ways) {
    Pack<float, 4> parts[kSplitsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + i * ways;
      if (split < arguments.splits) parts[i] = parts[i].load(from + split * split_floats);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSplitsAtOnce; ++i) sums[i % 4] += parts[i / 4][i % 4];
  }
  for (uint32_t apart = 1; apart < ways; apart *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ptx::kAllLanes, sum, apart);
  }
  if (thread % ways > 0 || row >= rows) return;
  Result* to = static_cast<Result*>(h_row < 0 ? arguments.d_w_ih : arguments.d_w_hh) +
               (layer * rows + row) * shape.gates * shape.units;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = at % shape.width() + i, of_extra = column - shape.gate_panels() * kPanelSide;
    const int unit = of_extra < 0 ? column / shape.gates : of_extra;
    const int gate = of_extra < 0 ? column % shape.gates : shape.gates - 1;
    // Of a split gate, each weight has only its own side.
    const bool is_own = !shape.has_extra || gate < shape.gates - 1 || (h_row < 0) == (of_extra < 0);
    if (unit < shape.units && is_own) to[gate * shape.units + unit] = Result(sums[i]);
  }
}

}  // namespace seqops::rnn

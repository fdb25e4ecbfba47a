// How a block of weight_gradient.cuh does a job. Its last warp loads each round's panels into a
// ring of stages, and the others multiply them.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "rnn/kernels/weight_gradient_plan.h"

namespace seqops::rnn {

extern __shared__ __align__(1024) char gradient_shared[];

// Jobs are numbered by split, and within it by tile.
template <int kLeft, int kRight>
struct GradientJob {
  int tile, split;
  int first_left, first_right, layer;
  int first_round, stride, rounds;

  __device__ GradientJob(const GradientArguments& arguments, uint32_t number) {
    const GradientSchedule& all = arguments.schedule;
    const uint32_t tiles = GradientTile{kLeft, kRight}.count(arguments.shape);
    tile = number % tiles, split = number / tiles;
    Digits digits{uint32_t(tile)};
    first_left = kLeft * digits.take(ceil_div(arguments.shape.left_panels(), kLeft));
    first_right = kRight * digits.take(ceil_div(arguments.shape.right_panels(), kRight));
    layer = digits.rest;
    if (all.queued_rounds) {
      first_round = split * all.queued_rounds, stride = 1;
      rounds = min(all.queued_rounds, all.rounds() - first_round);
    } else {
      // These splits take the rounds in turn, so that all blocks read near each other.
      const bool is_early = split < all.early_splits;
      first_round = is_early ? split : all.early_rounds + split - all.early_splits;
      stride = is_early ? all.early_splits : all.late_splits();
      rounds = ceil_div((is_early ? all.early_rounds : all.rounds()) - first_round, stride);
    }
  }
};

template <class Element, int kLeft, int kRight>
class GradientBlock {
  static constexpr GradientTile kTile{kLeft, kRight};

 public:
  using Job = GradientJob<kLeft, kRight>;
  using Sums = float[8 * kRight][4];
  static constexpr int kGemmWarps = 4 * kLeft;

  // The whole block calls this.
  __device__ explicit GradientBlock(const GradientArguments& arguments) : arguments_(arguments) {
    if (threadIdx.x == 0) loaded_.set_up(1), freed_.set_up(kGemmWarps * ptx::kWarpArrivals);
    ptx::fence_proxy_async_shared();
    __syncthreads();
  }

  __device__ bool is_loader() const { return warp_ == kGemmWarps; }

  __device__ void await_whole_pass() {
    ptx::await_previous_kernel();
    known_steps_ = arguments_.schedule.steps;
  }

  __device__ __forceinline__ void load(const Job& job) {
    const GradientSchedule& all = arguments_.schedule;
    const int directions = arguments_.shape.directions;
    const int instance = job.layer / directions, direction = job.layer % directions;
    // After the pass the order is free, and both directions read x together.
    const bool ascends = !all.overlaps() || arguments_.ascends[direction > 0];
#pragma unroll 1
    for (int round = 0; round < job.rounds; ++round, ++turn_) {
      const uint32_t index = job.first_round + round * job.stride;
      const int row = index % all.row_rounds() * all.panel_rows();
      const int done = index / all.row_rounds() * all.panel_steps;
      await_steps(done);
      const int time = ascends ? done : all.steps - done - all.panel_steps;
      freed_.wait(turn_ - kTile.stages());
      if (ptx::elect()) copy_panels(job, direction, {instance, row, time});
      __syncwarp();
    }
  }

  // Adds the job's products to `sums`, and calls `meanwhile(round)` during each round's.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(const Job& job, Sums& sums, Meanwhile meanwhile) {
    ptx::compute_now(sums);
#pragma unroll 1
    for (int round = 0; round < job.rounds; ++round, ++turn_) {
      const uint64_t left = ptx::matrix_descriptor(panel(warp_ / 4), kSquarePanelBytes);
      const uint64_t right = ptx::matrix_descriptor(panel(kLeft), kSquarePanelBytes);
      loaded_.wait(turn_);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kSquarePanelBytes; k += 16 * kLineBytes)
        ptx::wgmma<Element, 1, 1>(sums, ptx::moved(left, k), ptx::moved(right, k));
      ptx::wgmma_commit_group();
      meanwhile(round);
      // The stage before is freed while this one is multiplied.
      ptx::wgmma_wait_group<1>();
      if (round > 0) ptx::mbarrier_arrive_as_warp(freed_.barrier(turn_ - 1));
    }
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(sums);
    if (job.rounds > 0) ptx::mbarrier_arrive_as_warp(freed_.barrier(turn_ - 1));
  }

  // Calls `write(to, four)` for the thread's sums, whose order `column_at` gives.
  template <class Write>
  __device__ __forceinline__ void store(const Job& job, const Sums& sums, int copy,
                                        Write write) const {
    const GradientShape& shape = arguments_.shape;
    const int left = job.first_left + warp_ / 4, width = shape.width(), lane = threadIdx.x % 32;
    if (left >= shape.left_panels()) return;
    const int row = left * kPanelSide + warp_ % 4 * 16 + lane / 4;
    float* to = arguments_.partial_sums + copy * shape.split_floats() +
                job.layer * shape.layer_floats() + row * width + job.first_right * kPanelSide +
                lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < 8 * kRight; ++i) {
      const int lower = i % 2;  // the thread's other row
      const float *first = sums[i - lower] + 2 * lower, *second = sums[i - lower + 1] + 2 * lower;
      if (job.first_right + i / 8 < shape.right_panels()) {
        write(to + lower * 8 * width + i / 2 * 16,
              make_float4(first[0], first[1], second[0], second[1]));
      }
    }
  }

  // The loader passes a job's number on in a turn of its own.
  __device__ void send_number(uint32_t number) {
    freed_.wait(turn_ - kTile.stages());
    if (ptx::elect()) *number_slot() = number, ptx::mbarrier_arrive(loaded_.barrier(turn_));
    __syncwarp();
    ++turn_;
  }

  __device__ uint32_t receive_number() {
    loaded_.wait(turn_);
    const uint32_t number = ptx::uniform(*number_slot());
    ptx::mbarrier_arrive_as_warp(freed_.barrier(turn_++));
    return number;
  }

 private:
  static constexpr int kRingBytes = kTile.stages() * kTile.stage_bytes();

  __device__ uint32_t panel(int index) const {
    return shared_ + turn_ % kTile.stages() * kTile.stage_bytes() + index * kSquarePanelBytes;
  }

  __device__ uint32_t* number_slot() const {
    return reinterpret_cast<uint32_t*>(gradient_shared + kRingBytes + 2 * ptx::Signal::kBytes) +
           turn_ % kTile.stages();
  }

  // What a panel has beyond its array's own columns reaches only sums that nobody reads.
  __device__ __forceinline__ void copy_panels(const Job& job, int direction, PanelOrigin at) const {
    const GradientShape& shape = arguments_.shape;
    ptx::mbarrier_arrive_expect_tx(loaded_.barrier(turn_), kTile.stage_bytes());
    const auto copy = [&](int place, const TensorMap& map, int first_column, int number) {
      at.column = first_column + number * kPanelSide;
      ptx::load_panel(panel(place), map, at, loaded_.barrier(turn_));
    };
    const int unit = direction * shape.units;
#pragma unroll
    for (int i = 0; i < kLeft; ++i) {
      const int of_x = job.first_left + i, of_h = of_x - shape.input_panels();
      of_h < 0 ? copy(i, arguments_.x, 0, of_x) : copy(i, arguments_.h_prev, unit, of_h);
    }
#pragma unroll
    for (int i = 0; i < kRight; ++i) {
      const int of_gates = job.first_right + i, of_extra = of_gates - shape.gate_panels();
      of_extra < 0 || !shape.has_extra
          ? copy(kLeft + i, arguments_.d_gates, unit * shape.gates, of_gates)
          : copy(kLeft + i, arguments_.d_extra, unit, of_extra);
    }
  }

  // Until the backward pass has stored more than `done` steps. It announces all but its last chunk.
  __device__ void await_steps(int done) {
    if (done < known_steps_) return;
    const GradientSchedule& all = arguments_.schedule;
    const int chunk = done / all.chunk_steps;
    known_steps_ = (chunk + 1) * all.chunk_steps;
    if (known_steps_ >= all.steps) return await_whole_pass();
    ptx::await_counter(arguments_.progress.counters + chunk, arguments_.progress.announcers);
    ptx::fence_proxy_async_global();
  }

  const GradientArguments& arguments_;
  const int warp_ = ptx::uniform(threadIdx.x / 32);
  const uint32_t shared_ = ptx::shared_address(gradient_shared);
  const ptx::Signal loaded_{shared_ + kRingBytes}, freed_{loaded_.first + ptx::Signal::kBytes};
  uint32_t turn_ = 0;    // of the ring
  int known_steps_ = 0;  // that the backward pass has stored
};

}  // namespace seqops::rnn

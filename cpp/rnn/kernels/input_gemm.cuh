// The GEMM for the input side of the gates on Hopper: see input_gemm_plan.h. docs/kernels.md
// explains how it overlaps the forward pass.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "rnn/kernels/input_gemm_plan.h"

namespace seqops::rnn {

extern __shared__ __align__(1024) char input_shared[];

struct InputJob {
  int column, row, time, chunk;

  __device__ InputJob(const InputArguments& arguments, uint32_t number) {
    const InputSchedule& all = arguments.schedule;
    Digits digits{number};
    // The last tile moves back, since the next direction's columns are for other steps.
    const int own_column =
        min(int(digits.take(all.column_tiles())) * kTileColumns, all.width - kTileColumns);
    const int direction = digits.take(all.directions);
    column = direction * all.width + own_column;
    row = digits.take(all.row_tiles()) * all.panel_rows();
    const int panel = digits.rest;
    time =
        (arguments.reverse || direction > 0 ? all.panels() - 1 - panel : panel) * all.panel_steps;
    chunk = panel / all.chunk_panels;
  }
};

template <class Element>
class InputBlock {
  static constexpr int kPanelColumns = kLineBytes / sizeof(Element);
  static constexpr int kPanels = kTileColumns / kPanelColumns;
  // A panel of x or of the gates, and one of the weights.
  static constexpr int kPanelBytes = kTilePositions * kLineBytes;
  static constexpr int kWeightBytes = kStageInputs * kLineBytes;
  using Sums = float[kTileColumns / 8][4];

 public:
  // The whole block calls this.
  __device__ explicit InputBlock(const InputArguments& arguments) : arguments_(arguments) {
    if (threadIdx.x == 0) {
      constexpr int kArrivals = kInputGemmWarps * ptx::kWarpArrivals;
      loaded_.set_up(1), freed_.set_up(kArrivals), written_.set_up(kArrivals), stored_.set_up(1);
    }
    ptx::fence_proxy_async_shared();
    __syncthreads();
  }

  __device__ __forceinline__ void run() {
    if (warp_ < kInputGemmWarps) {
      each_job([&](const InputJob&, uint32_t count) { multiply(count); });
    } else if (warp_ == kInputGemmWarps) {
      each_job([&](const InputJob& job, uint32_t) { load(job); });
    } else if (threadIdx.x % 32 == 0) {
      each_job([&](const InputJob& job, uint32_t count) { store(job, count); });
    }
  }

 private:
  // Calls `take(job, count)`, with the count of the block's jobs before it.
  template <class Take>
  __device__ __forceinline__ void each_job(Take take) const {
    uint32_t number = arguments_.first_job + blockIdx.x;
#pragma unroll 1
    for (uint32_t count = 0; number < arguments_.end_job; ++count, number += gridDim.x)
      take({arguments_, number}, count);
  }

  __device__ uint32_t stage() const { return shared_ + turn_ % kInputStages * kInputStageBytes; }

  __device__ __forceinline__ void load(const InputJob& job) {
#pragma unroll 1
    for (int k = 0; k < arguments_.schedule.inputs; k += kStageInputs, ++turn_) {
      freed_.wait(turn_ - kInputStages);
      if (ptx::elect()) {
        const uint32_t barrier = loaded_.barrier(turn_);
        ptx::mbarrier_arrive_expect_tx(barrier, kInputStageBytes);
        ptx::load_panel(stage(), arguments_.x, {0, job.row, job.time, k}, barrier);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          ptx::load_panel(stage() + kPanelBytes + i * kWeightBytes, arguments_.w_ih,
                          {0, k, 0, job.column + i * kPanelColumns}, barrier);
        }
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void multiply(uint32_t count) {
    Sums sums = {};
    ptx::compute_now(sums);
#pragma unroll 1
    for (int k = 0; k < arguments_.schedule.inputs; k += kStageInputs, ++turn_) {
      const uint64_t x = ptx::matrix_descriptor(stage() + warp_ / 4 * kPanelBytes / 2, 16);
      const uint64_t weights = ptx::matrix_descriptor(stage() + kPanelBytes, kWeightBytes);
      loaded_.wait(turn_);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStageInputs; i += 16) {
        ptx::wgmma<Element, 0, 1>(sums, ptx::moved(x, i * sizeof(Element)),
                                  ptx::moved(weights, i * kLineBytes));
      }
      ptx::wgmma_commit_group();
      // The stage before is freed while this one is multiplied.
      ptx::wgmma_wait_group<1>();
      if (k > 0) ptx::mbarrier_arrive_as_warp(freed_.barrier(turn_ - 1));
    }
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(sums);
    ptx::mbarrier_arrive_as_warp(freed_.barrier(turn_ - 1));
    write(sums, count);
  }

  // Into shared memory, swizzled as TMA wants it.
  __device__ __forceinline__ void write(const Sums& sums, uint32_t count) const {
    const uint32_t lane = ptx::settled(threadIdx.x) % 32;
    const uint32_t line = shared_ + kResultStart + (warp_ * 16 + lane / 4) * kLineBytes;
    const uint32_t first = line + lane / 4 * 16 + lane % 4 * 4;
    stored_.wait(count - 1);
#pragma unroll
    for (int i = 0; i < kTileColumns / 8; ++i) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float two[] = {sums[i][2 * lower], sums[i][2 * lower + 1]};
        ptx::store_shared((first ^ i % 8 * 16) + i / 8 * kPanelBytes + lower * 8 * kLineBytes,
                          Pack<Element, 2>::of(two));
      }
    }
    ptx::fence_proxy_async_shared();
    ptx::mbarrier_arrive_as_warp(written_.barrier(count));
  }

  // One thread calls this.
  __device__ __forceinline__ void store(const InputJob& job, uint32_t count) const {
    written_.wait(count);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      ptx::store_panel(arguments_.gates, {0, job.row, job.time, job.column + i * kPanelColumns},
                       shared_ + kResultStart + i * kPanelBytes);
    }
    ptx::await_read_panels();
    ptx::mbarrier_arrive(stored_.barrier(count));
    ptx::await_written_panels();
    ptx::raise_counter(arguments_.counters + job.chunk);
  }

  __device__ ptx::Signal signal(int index) const {
    return {shared_ + kInputBarriersStart + index * ptx::Signal::kBytes};
  }

  const InputArguments& arguments_;
  const int warp_ = ptx::uniform(threadIdx.x / 32);
  const uint32_t shared_ = ptx::shared_address(input_shared);
  // The first two are for each turn of the ring, and the others for each job's results.
  const ptx::Signal loaded_ = signal(0), freed_ = signal(1), written_ = signal(2),
                    stored_ = signal(3);
  uint32_t turn_ = 0;
};

// It waits for no later kernel, so one that starts after all its blocks may safely wait for it.
template <class Element>
__global__ __launch_bounds__(kInputThreads, 1) void multiply_inputs(
    const __grid_constant__ InputArguments arguments) {
  ptx::launch_dependents();
  InputBlock<Element>(arguments).run();
  // So that the end of this launch also means the end of the one before.
  ptx::await_previous_kernel();
}

}  // namespace seqops::rnn

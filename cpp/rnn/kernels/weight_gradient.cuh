// The GEMM for the weights' gradients on Hopper: see weight_gradient_plan.h. docs/kernels.md
// explains how these kernels overlap the backward pass.
#pragma once

#include "rnn/kernels/weight_gradient_block.cuh"

namespace seqops::rnn {

constexpr int kWritingRounds = 8;  // about as long as a job's sums take to reach L2

__device__ inline void store_sums(float* to, float4 sums) { *reinterpret_cast<float4*>(to) = sums; }

// For a small layer. The early splits come first, as the first blocks get the idle multiprocessors.
template <class Element, int kLeft, int kRight>
__global__ __launch_bounds__(gradient_threads(kLeft), 1) void multiply_gradients(
    const __grid_constant__ GradientArguments arguments) {
  using Block = GradientBlock<Element, kLeft, kRight>;
  Block block(arguments);
  const typename Block::Job job(arguments, blockIdx.x);
  if (job.split >= arguments.schedule.early_splits) block.await_whole_pass();
  if (block.is_loader()) return block.load(job);
  typename Block::Sums sums = {};
  block.multiply(job, sums, [](int) {});
  block.store(job, sums, job.split, store_sums);
}

// For a large layer. Each block takes the next job until none is left, and a tile's splits add
// their sums in order. So a job waits only for earlier ones, which some block has already taken.
template <class Element, int kLeft, int kRight>
__global__ __launch_bounds__(gradient_threads(kLeft), 1) void multiply_queued_gradients(
    const __grid_constant__ GradientArguments arguments) {
  using Block = GradientBlock<Element, kLeft, kRight>;
  Block block(arguments);
  const uint32_t jobs =
      GradientTile{kLeft, kRight}.count(arguments.shape) * arguments.schedule.splits;
  if (block.is_loader()) {
#pragma unroll 1
    while (true) {
      const uint32_t number = ptx::uniform(threadIdx.x % 32 ? 0 : atomicAdd(arguments.queue, 1));
      block.send_number(number);
      if (number >= jobs) return;
      block.load({arguments, number});
    }
  }
  // Raising a counter waits for the job's writes, so that is put off until they have arrived.
  uint32_t* finished_warps = nullptr;  // of the last job's tile
  const auto report_last_job = [&] {
    if (finished_warps) ptx::raise_counter_as_warp(finished_warps);
  };
#pragma unroll 1
  for (uint32_t number; (number = block.receive_number()) < jobs;) {
    const typename Block::Job job(arguments, number);
    typename Block::Sums sums = {};
    block.multiply(job, sums, [&](int round) {
      if (round == min(kWritingRounds, job.rounds - 1)) report_last_job();
    });
    finished_warps = arguments.queue + 1 + job.tile;
    if (job.split == 0) {
      block.store(job, sums, 0, store_sums);
    } else {
      ptx::await_counter(finished_warps, job.split * Block::kGemmWarps);
      block.store(job, sums, 0, ptx::add_to_global);
    }
  }
  report_last_job();
}

}  // namespace seqops::rnn

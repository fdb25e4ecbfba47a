// What the warps of a fused kernel's block share: its place in the plan, its buffers and signals.
//
// A tile of S steps takes S + 1 rounds. Forward the first only sets up h, and backward the last
// only finishes the GEMM. Rounds count on from one tile to the next.
#pragma once

#include "device/for_each_index.cuh"
#include "device/tma.cuh"
#include "rnn/kernels/fused_plan.h"
#include "rnn/kernels/units.cuh"

namespace seqops::rnn {

extern __shared__ __align__(1024) char fused_shared[];

// Some rows of a layer. Unlike in the other kernels they all take the same time at each step, so
// that one copy serves them all. A row that runs backwards therefore idles until its last element.
// All lanes of a warp must call the methods, and each looks after one row.
class RowTile {
 public:
  __device__ RowTile(const Problem& p, int layer, int first, int rows)
      : first_row(first), p_(p), backwards_(p.reverse || layer % p.directions == 1) {
    const int instance = layer / p.directions, lane = threadIdx.x % 32;
    length_ = lane < rows && first + lane < p.rows ? row_length(p, instance, first + lane) : 0;
    steps = p.lengths ? __reduce_max_sync(ptx::kAllLanes, length_) : p.steps;
    resets_ = p.resets + (int64_t(instance) * p.rows + first + lane) * p.steps;
  }

  __device__ int time(int step) const { return backwards_ ? steps - 1 - step : step; }

  // A bit for each row.
  __device__ uint32_t active(int step) const {
    return p_.lengths ? __ballot_sync(ptx::kAllLanes, time(step) < length_) : ptx::kAllLanes;
  }

  // As in `Indexer`. `cuts` makes a bit for each row of it, and is the first to wait for the load.
  __device__ uint32_t cut_after(int step) const {
    const uint32_t t = time(step) + !backwards_;
    return p_.resets && t < length_ ? resets_[t] : 0;
  }
  __device__ uint32_t cuts(uint32_t cut) const {
    return p_.resets ? __ballot_sync(ptx::kAllLanes, cut) : 0;
  }

  int first_row, steps;

 private:
  const Problem& p_;
  const bool backwards_;
  int length_;
  const uint8_t* resets_;
};

// `Config` is what the launcher writes for one kernel.
template <class Config>
struct FusedBlock : Config {
  using Config::kPlan;
  using Element = typename Config::Math::Element;

  const Problem& problem;
  const FusedArguments& arguments;
  int rank, cluster, layer;
  uint32_t shared;  // the address of fused_shared

  __device__ FusedBlock(const Problem& p, const FusedArguments& given)
      : problem(p), arguments(given), shared(ptx::shared_address(fused_shared)) {
    Digits digits{blockIdx.x};
    rank = digits.take(kPlan.blocks), cluster = digits.take(given.clusters_per_layer);
    layer = digits.rest;
  }

  template <class Visit>
  __device__ __forceinline__ void each_tile(Visit visit) const {
#pragma unroll 1
    for (int first = cluster * kPlan.rows; first < problem.rows;
         first += arguments.clusters_per_layer * kPlan.rows) {
      visit(RowTile(problem, layer, first, kPlan.rows));
    }
  }

  __device__ const char* weights() const {
    return problem.workspace + (int64_t(layer) * kPlan.blocks + rank) * kPlan.weight_bytes();
  }

  __device__ uint32_t exchange(uint32_t round) const {
    return shared + kPlan.exchange_start() + round % 2 * kPlan.exchange_bytes();
  }
  __device__ uint32_t stage(uint32_t round) const {
    constexpr int kBytes = kPlan.offset(kPlan.loaded());
    return shared + kPlan.stages_start() + round % kPlan.stages * kBytes;
  }
  __device__ uint32_t output_stage(uint32_t round) const {
    if constexpr (kPlan.backward) {
      return stage(round);
    } else {
      constexpr int kBytes = kPlan.offset(kPlan.stored());
      return shared + kPlan.outputs_start() + round % kOutputStages * kBytes;
    }
  }

  // A round's stage is loaded, the cells write their results, and those are stored. In a cluster,
  // what the other blocks sent has arrived.
  __device__ ptx::Signal loaded() const { return signal(0); }
  __device__ ptx::Signal written() const { return signal(1); }
  __device__ ptx::Signal stored() const { return signal(2); }
  __device__ ptx::Signal exchanged() const { return signal(3); }

  // The whole block calls this, and then synchronises.
  __device__ void set_up() const {
    static_assert(4 * ptx::Signal::kBytes <= kFusedBarrierBytes);
    constexpr int kWriters = 4 * kPlan.groups * ptx::kWarpArrivals, kStride = 16 * kPlan.threads();
    if (threadIdx.x < 4) signal(threadIdx.x).set_up(threadIdx.x == 1 ? kWriters : 1);
    for (int at = 16 * threadIdx.x; at < kPlan.input_weight_bytes(); at += kStride)
      ptx::cp_async(shared + at, weights() + kPlan.held_bytes() + at);
    ptx::cp_async_commit_group();
    // Zero weights meet the padding of h, which must therefore hold no NaN.
    for (int at = kPlan.exchange_start() + 16 * threadIdx.x; at < kPlan.stages_start();
         at += kStride)
      ptx::store_shared(shared + at, uint4{});
    ptx::cp_async_wait_group<0>();
    ptx::fence_proxy_async_shared();
  }

 private:
  __device__ ptx::Signal signal(uint32_t index) const {
    return {shared + kPlan.barriers_start() + index * ptx::Signal::kBytes};
  }
};

}  // namespace seqops::rnn

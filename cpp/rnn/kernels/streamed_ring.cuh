// The GEMM of the streamed kernel. Two warps fill a ring of stages, one with weights and one
// with the operand, and eight multiply them. Only the operand waits for the step before, so the
// ring is full of weights by the time that it comes.
#pragma once

#include "device/accumulators.cuh"
#include "rnn/kernels/streamed_weights.cuh"

namespace seqops::rnn {

// One tile, and its parts of the workspace. Its operand for a round is written in the round before.
struct StreamedTile {
  const Problem& p;
  const StreamedPlan& plan;
  int row_tile, column_tile, split, layer;

  __device__ StreamedTile(const StreamedArguments& a, uint32_t index) : p(a.problem), plan(a.plan) {
    Digits digits{index};
    row_tile = digits.take(plan.row_tiles), column_tile = digits.take(plan.column_tiles);
    split = digits.take(plan.splits), layer = digits.rest;
  }

  __device__ int first_row() const { return row_tile * kStreamedTile; }
  __device__ int rows() const { return min(p.rows - first_row(), kStreamedTile); }
  __device__ int first_stage(int of_split) const { return plan.stages * of_split / plan.splits; }
  __device__ int stages() const { return first_stage(split + 1) - first_stage(split); }

  __device__ char* operand(int round) const {
    return p.workspace + plan.operands_start +
           int64_t(2 * layer + (round & 1)) * plan.stages * p.rows * kLineBytes;
  }

  // Counter 0 counts the tiles that have written their part of these rows' operand, and the others
  // the splits of a tile that have written their sums.
  __device__ uint32_t* counter(int which) const {
    const int64_t index =
        (int64_t(layer) * plan.row_tiles + row_tile) * (1 + p.backward * plan.column_tiles) + which;
    return reinterpret_cast<uint32_t*>(p.workspace + plan.counters_start + index * kCounterBytes);
  }
};

template <class Math, int kColumns>
class Ring {
  using A = StageLayout<typename Math::Element, kStreamedTile, Major::kK>;
  using B = StageLayout<typename Math::Element, kColumns, Major::kK>;
  static constexpr int kSlotBytes = A::kBytes + B::kBytes;

 public:
  // Either way, a warp has 16 rows and all the columns.
  using Accumulators = std::conditional_t<kArchitecture.has_wgmma() && !Math::kExact,
                                          WarpgroupAccumulators<Math, A, B, 1>,
                                          WarpAccumulators<Math, A, B, kColumns, true>>;

  // The whole block must call this.
  __device__ explicit Ring(const StreamedPlan& plan) : slots_(plan.slots) {
    extern __shared__ __align__(1024) char ring_shared[];
    shared_ = ptx::shared_address(ring_shared);
    if (threadIdx.x < slots_) {
      ptx::mbarrier_init(filled(threadIdx.x), 2 * ptx::kBulkArrivals);
      ptx::mbarrier_init(freed(threadIdx.x), kTileThreads / 32 * ptx::kWarpArrivals);
    }
    ptx::fence_proxy_async_shared();
    __syncthreads();
  }

  // What a filling warp does from start to end.
  __device__ void fill(const StreamedArguments& arguments, bool with_weights) {
    const auto& p = arguments.problem;
    const auto& plan = arguments.plan;
    for (int round = 0; round < p.steps; ++round) {
      for (uint32_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
        const StreamedTile tile(arguments, index);
        const char* from;
        int64_t stride = B::kBytes;
        if (with_weights) {
          from = p.workspace + (int64_t(tile.layer) * plan.column_tiles + tile.column_tile) *
                                   plan.stages * stride;
        } else {
          from = tile.operand(round) + int64_t(tile.first_row()) * kLineBytes,
          stride = int64_t(p.rows) * kLineBytes;
          ptx::await_counter(tile.counter(0), (round + 1u) * plan.column_tiles * plan.splits);
          ptx::fence_proxy_async_global();
        }
        from += tile.first_stage(tile.split) * stride;
        // Odd rounds go backwards along K, and so start with the weights still in L2.
        if (round & 1) from += (tile.stages() - 1) * stride, stride = -stride;
        const int bytes = with_weights ? B::kBytes : tile.rows() * kLineBytes;
        for (int left = tile.stages(); left > 0; --left, from += stride, advance()) {
          ptx::mbarrier_wait(freed(slot_), parity_ ^ 1);
          ptx::cp_async_bulk(stage() + with_weights * A::kBytes, from, bytes, filled(slot_));
        }
      }
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
  }

  // Rows beyond the problem get sums of whatever the ring held.
  __device__ void multiply(Accumulators& accumulators, const StreamedTile& tile) {
    const auto each_stage = [&](auto use, auto finish) {
      int last = -1;
#pragma unroll 1
      for (int left = tile.stages(); left > 0; --left, last = slot_, advance()) {
        ptx::mbarrier_wait(filled(slot_), parity_);
        use();
        if (last >= 0) release(last);
      }
      finish();
      release(last);
    };
    if (accumulators.idle(tile.rows())) {
      each_stage([] {}, [] {});
    } else {
      each_stage([&] { accumulators.add(WholeStage{stage()}, stage() + A::kBytes, [] {}); },
                 [&] { accumulators.finish(); });
    }
  }

 private:
  __device__ uint32_t stage() const { return shared_ + slot_ * kSlotBytes; }
  __device__ uint32_t filled(int slot) const { return shared_ + slots_ * kSlotBytes + 16 * slot; }
  __device__ uint32_t freed(int slot) const { return filled(slot) + 8; }

  __device__ void advance() {
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
  }
  __device__ void release(int slot) const { ptx::mbarrier_arrive_as_warp(freed(slot)); }

  const int slots_;
  uint32_t shared_;
  int slot_ = 0, parity_ = 0;
};

}  // namespace seqops::rnn

// The product warps of a resident kernel. They hold the weights for the whole sequence, as the
// A operand of mma.sync, and multiply each tile's operand by them in turn. They know no cell.
#pragma once

#include "rnn/resident_team.cuh"

namespace seqops::rnn {

// Backward sums cross between blocks, so they travel in the compute type.
template <class Math, bool kBackward>
using SumElement = std::conditional_t<kBackward, typename Math::Element, float>;

// Rewrites the weights as the fragments that each warp will hold:
// [layer][block][warp][chunk][stack][2][lane], 16 bytes each.
template <class Math>
__global__ void pack_weights(const __grid_constant__ ResidentArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const Plan& plan = arguments.plan;
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= plan.weight_bytes / 16) return;
  uint32_t rest = index / 64;
  const auto take = [&](uint32_t size) {
    const uint32_t digit = rest % size;
    rest /= size;
    return int(digit);
  };
  const int lane = index % 32, half = index / 32 % 2, tile = take(plan.stack);
  const int chunk = take(plan.warp_chunks), warp = take(plan.product_warps);
  const int rank = take(plan.blocks), layer = rest;
  const int pass = chunk / plan.chunks * plan.product_warps + warp;
  const int first_word = (pass % plan.slices * plan.chunks + chunk % plan.chunks) * 16 + half * 8;
  const StackOrder order(plan.stack, p.backward ? sizeof(Element) : 4);
  const int width = p.gates() * p.units;
  const Element* weights = static_cast<const Element*>(p.weights) + int64_t(layer) * p.units * width;

  constexpr int kPerWord = 4 / sizeof(Element);
  float values[4 * kPerWord];
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i) {
    const int word = i / kPerWord;
    const int m = pass / plan.slices * 16 * plan.stack + order.position(lane / 4, 2 * tile + word % 2);
    const int k = (first_word + word / 2 * 4 + lane % 4) * kPerWord + i % kPerWord;
    const int own = p.backward ? k : m, source = p.backward ? m : k;
    const int gate = own / plan.units, unit = rank * plan.units + own % plan.units;
    const bool real = gate < p.gates() && unit < p.units && source < p.units;
    values[i] = real ? float(weights[int64_t(source) * width + gate * p.units + unit]) : 0.f;
  }
  as_operand<Math>(values).store(p.workspace + index * 16);
}

template <class Math, bool kBackward, int kStack>
class ProductWarp {
  using Sum = SumElement<Math, kBackward>;
  static constexpr int kRun = StackOrder(kStack, sizeof(Sum)).run;
  static constexpr int kHeld = kRegisterChunks / kStack;
  // A lone tile sums its chunk's two halves apart, or each product would wait for the last.
  static constexpr int kChains = kStack == 1 ? 2 : kStack;

 public:
  __device__ ProductWarp(const Team<kBackward>& team, int warp) : team_(team), plan_(team.plan) {
    const int lane = threadIdx.x % 32, slice = warp % plan_.slices;
    chunks_ = ceil_div(max(plan_.passes - warp, 0), plan_.product_warps) * plan_.chunks;
    const int64_t owner = (int64_t(team.layer) * plan_.blocks + team.rank) * plan_.product_warps + warp;
    const uint4* packed = reinterpret_cast<const uint4*>(team.problem.workspace) +
                          owner * plan_.warp_chunks * kStack * 64 + lane;
#pragma unroll
    for (int i = 0; i < 2 * kRegisterChunks; ++i) {
      held_[i] = i < 2 * kStack * chunks_ ? packed[32 * i] : uint4{};
    }
    spilled_ = team.spilled_weights() + 16 * lane +
               warp * max(plan_.warp_chunks - kHeld, 0) * kStack * kChunkWeightBytes;
    uint4* spilled = reinterpret_cast<uint4*>(resident_shared + spilled_);
#pragma unroll 4
    for (int i = 2 * kRegisterChunks; i < 2 * kStack * chunks_; ++i) {
      spilled[32 * (i - 2 * kRegisterChunks)] = packed[32 * i];
    }

    // Column n of the product is row n / 2 + n % 2 * 4 of the tile, so that a lane gets the sums
    // of rows lane % 4 and lane % 4 + 4. Columns beyond the tile repeat its last row.
    const int row = min(lane % 8 / 2 + lane % 2 * 4, plan_.rows - 1);
    operand_offset_ = row * plan_.operand_stride + slice * plan_.chunks * kChunkBytes + lane / 8 * 16;
    const int source = (kBackward ? team.rank * plan_.slices : 0) + slice;
    sums_offset_ = (source * plan_.rows + lane % 4) * plan_.sums_stride;
    first_position_ = warp / plan_.slices * 16 * kStack + lane / 4 * kRun;
    pass_stride_ = plan_.product_warps / plan_.slices * 16 * kStack;
    units_inverse_ = 0xffffffffu / plan_.units + 1;
  }

  __device__ void run(int steps) const {
    const bool cluster = plan_.home == Home::kCluster;
    for (int round = 0; round < steps; ++round) {
      for (int tile = 0; tile < plan_.tiles; ++tile) {
        const uint32_t operand =
            ptx::shared_address(resident_shared) + team_.operand(tile, round) + operand_offset_;
        if (cluster && !kBackward) {
          team_.await_crossing(tile, round);
        } else {
          team_.take_operand(tile);
        }
        multiply(operand, tile, round);
        if (!(cluster && kBackward)) team_.give_sums(tile);
      }
    }
  }

 private:
  __device__ void multiply(uint32_t operand, int tile, int round) const {
    float sum[kChains][4] = {};
    int chunk = 0, position = first_position_;
    uint4 b = ptx::load_matrices(operand);
    const auto add_chunk = [&](const uint4* weights, int stride) {
      chunk = chunk + 1 == plan_.chunks ? 0 : chunk + 1;
      const uint4 next = ptx::load_matrices(operand + chunk * kChunkBytes);
#pragma unroll
      for (int s = 0; s < kStack; ++s) Math::mma(sum[s], weights[2 * s * stride], b.x, b.y);
#pragma unroll
      for (int s = 0; s < kStack; ++s) {
        Math::mma(sum[kStack == 1 ? 1 : s], weights[(2 * s + 1) * stride], b.z, b.w);
      }
      b = next;
      if (chunk == 0) {
        emit(sum, position, tile, round);
        position += pass_stride_;
      }
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i >= chunks_) return;
      add_chunk(held_ + 2 * kStack * i, 1);
    }
#pragma unroll 1
    for (int i = 0; i < chunks_ - kHeld; ++i) {
      add_chunk(reinterpret_cast<const uint4*>(resident_shared + spilled_) + 64 * kStack * i, 32);
    }
  }

  // Sends a finished pass to the cells that own it, and clears the sums.
  __device__ void emit(float (&sum)[kChains][4], int first_position, int tile, int round) const {
#pragma unroll
    for (int start = 0; start < 2 * kStack; start += kRun) {
      const int position = first_position + StackOrder(kStack, sizeof(Sum)).position(0, start);
      const int rank = kBackward ? __umulhi(position, units_inverse_) : 0;
      const int offset = sums_offset_ + (position - rank * plan_.units) * int(sizeof(Sum));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float values[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const int word = (start + i) % 2 * 2 + half;
          values[i] = sum[(start + i) / 2][word];
          if constexpr (kStack == 1) values[i] += sum[1][word];
        }
        if (position < plan_.extent && threadIdx.x % 4 + 4 * half < plan_.rows) {
          deliver(Pack<Sum, kRun>::of(values), rank, offset + 4 * half * plan_.sums_stride, tile, round);
        }
      }
    }
#pragma unroll
    for (int s = 0; s < kChains; ++s) sum[s][0] = sum[s][1] = sum[s][2] = sum[s][3] = 0.f;
  }

  __device__ void deliver(const Pack<Sum, kRun>& sums, int rank, int offset, int tile, int round) const {
    if (kBackward && plan_.home == Home::kCluster) {
      const uint32_t to = ptx::shared_address(resident_shared) + team_.sums(tile, round) + offset;
      ptx::send(ptx::in_block(to, rank), sums.words, ptx::in_block(team_.byte_barrier(tile, round), rank));
    } else if (kBackward && plan_.home == Home::kGrid) {
      sums.store(team_.mailbox(tile, round) + (rank * plan_.sums_bytes + offset));
    } else {
      sums.store(resident_shared + team_.sums(tile, round) + offset);
    }
  }

  const Team<kBackward>& team_;
  const Plan& plan_;
  uint4 held_[2 * kRegisterChunks];
  int chunks_, spilled_, operand_offset_, sums_offset_, first_position_, pass_stride_;
  uint32_t units_inverse_;
};

}  // namespace seqops::rnn

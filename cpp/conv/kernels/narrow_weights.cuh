// The weight gradient of a narrow layer: narrow_plan.h has its terms. Both operands lie in shared
// memory with positions as lines, and ldmatrix transposes them.
#pragma once

#include "conv/kernels/transposing_span.cuh"

namespace seqops::conv {

template <class Math, int kRowTiles, int kColumnTiles>
class NarrowGradientWarp {
  using Element = typename Math::Element;

 public:
  __device__ NarrowGradientWarp(const Problem& p, const NarrowGradientPlan& plan)
      : p_(p), plan_(plan) {
    Digits digits{threadIdx.x / 32};
    first_row_tile_ = digits.take(plan.row_chunks) * kRowTiles;
    first_column_tile_ = digits.take(plan.column_chunks) * kColumnTiles;
    group_ = digits.take(plan.input.groups), split_ = digits.rest;

    has_bias_ = first_row_tile_ == (plan.row_chunks - 1) * kRowTiles;

    // Granules beyond the last repeat it, and their sums are dropped.
    const int half = threadIdx.x / 8 % 2, position = threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8;
    const Span &input = plan.input, &output = plan.output;
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const int granule = min(2 * (first_row_tile_ + m) + half, p.taps * input.granules() - 1);
      a_[m] = group_ * input.group_bytes() + position * input.pitch() +
              input.window_offset(granule, p.dilation);
    }
#pragma unroll
    for (int pair = 0; pair < kColumnTiles / 2; ++pair) {
      const int granule =
          min(first_column_tile_ + 2 * pair + int(threadIdx.x % 32 / 16), output.granules() - 1);
      b_[pair] = input.bytes() + group_ * output.group_bytes() + threadIdx.x % 16 * output.pitch() +
                 granule * kVectorBytes;
    }
  }

  // Adds the warp's share of a stage's first `positions`.
  __device__ __forceinline__ void add(uint32_t stage, int positions) {
    if (split_ >= plan_.splits) return;
    const int apart = 16 * plan_.splits, steps = plan_.output.lines / apart;
    int first = 16 * split_;
    if (positions == plan_.output.lines) {
#pragma unroll 8
      for (int step = 0; step < steps; ++step, first += apart) add_step(stage, first, ~0u, ~0u);
    }
    // The outputs beyond are zeros, which would turn an infinite input into NaN.
    const auto mask = [&](int at) {
      const int left = positions - first - at - int(threadIdx.x % 4 * 2);
      return left >= 2 ? ~0u : left == 1 ? 0xffffu : 0u;
    };
#pragma unroll 1
    for (; first < positions; first += apart) add_step(stage, first, mask(0), mask(8));
  }

  // The whole block calls this. The first split takes in the others, in order.
  __device__ __forceinline__ void add_up_splits(uint32_t shared) {
    const uint32_t own = shared + threadIdx.x % 32 * 16 +
                         threadIdx.x / 32 % plan_.warps_per_split() * (sizeof acc_ * 32);
#pragma unroll 1
    for (int other = 1; other < plan_.splits; ++other) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRowTiles * kColumnTiles && split_ == other; ++i)
        ptx::store_shared(own + i * 512,
                          WidePack<float>::of(acc_[i / kColumnTiles][i % kColumnTiles]));
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRowTiles * kColumnTiles && split_ == 0; ++i) {
        const auto part = ptx::load_shared<WidePack<float>>(own + i * 512);
#pragma unroll
        for (int j = 0; j < 4; ++j) acc_[i / kColumnTiles][i % kColumnTiles][j] += part[j];
      }
    }
  }

  // `sums` is one partial sum, as WeightSums describes it, from the block's first column on.
  __device__ __forceinline__ void store(float* sums) const {
    const int granules = plan_.input.granules(), inputs = plan_.input.channels;
    const int quad = threadIdx.x % 32 / 4;
#pragma unroll
    for (int line = 0; line < 2 * kRowTiles && split_ == 0; ++line) {
      const bool is_bias = has_bias_ && line == 2 * kRowTiles - 1;
      const int granule = 2 * first_row_tile_ + line, tap = is_bias ? p_.taps : granule / granules;
      const int channel = is_bias ? quad : granule % granules * kGranule + quad;
      const bool real = is_bias ? quad == 0 : tap < p_.taps && channel < inputs;
      float* to = sums + int64_t(tap * inputs + channel) * p_.output.channels +
                  group_ * plan_.output.channels;
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        const int column = (first_column_tile_ + tile) * 8 + threadIdx.x % 4 * 2;
        if (real && column < plan_.output.channels)
          Pack<float, 2>::of(acc_[line / 2][tile] + line % 2 * 2).store(to + column);
      }
    }
  }

 private:
  // The masks are for a lane's positions among the first eight, and among the others.
  __device__ __forceinline__ void add_step(uint32_t stage, int first, uint32_t low, uint32_t high) {
    uint4 b[kColumnTiles / 2];
#pragma unroll
    for (int pair = 0; pair < kColumnTiles / 2; ++pair)
      b[pair] = ptx::ldmatrix_trans(stage + first * plan_.output.pitch() + b_[pair]);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      uint4 a = ptx::ldmatrix_trans(stage + first * plan_.input.pitch() + a_[m]);
      a = {a.x & low, a.y & low, a.z & high, a.w & high};
      if (m == kRowTiles - 1 && has_bias_) a.y = a.w = Element::pair(1.f, 1.f);
#pragma unroll
      for (int pair = 0; pair < kColumnTiles / 2; ++pair) {
        Math::mma(acc_[m][2 * pair], a, b[pair].x, b[pair].y);
        Math::mma(acc_[m][2 * pair + 1], a, b[pair].z, b[pair].w);
      }
    }
  }

  const Problem& p_;
  const NarrowGradientPlan& plan_;
  int first_row_tile_, first_column_tile_, group_, split_;
  bool has_bias_;                           // the last granule reads ones, which gives its gradient
  int a_[kRowTiles], b_[kColumnTiles / 2];  // a lane's offsets in a stage
  float acc_[kRowTiles][kColumnTiles][4] = {};
};

template <class Config, class InputCopier, class OutputCopier>
__global__ __launch_bounds__(kNarrowThreads, 2) void narrow_weight_gradient(
    const __grid_constant__ NarrowGradientArguments arguments) {
  const Problem p = specialised(arguments.problem, Config::kLayer);
  constexpr NarrowGradientPlan plan = Config::kPlan;
  const int parts = arguments.sums.splits, positions = plan.output.lines;
  Digits digits{blockIdx.x};
  const int first_column = digits.take(plan.column_blocks) * plan.output.channels;
  const int outputs_per_group = plan.column_blocks * plan.output.channels;
  const int first_group = digits.take(p.groups / plan.input.groups) * plan.input.groups;
  const int part = digits.take(parts), instance = digits.rest;
  InputCopier inputs(plan.input, p.input, plan.input.channels, first_group);
  OutputCopier outputs(plan.output, p.output, outputs_per_group, first_group);
  const uint32_t stages = ptx::shared_address(narrow_shared);
  const uint32_t tiles_per_row = ceil_div(p.output.steps, positions);

  // Returns how many of the tile's positions count.
  const auto start_copy = [&](uint32_t tile, int slot) {
    const int64_t row = int64_t(instance) * p.rows + tile / tiles_per_row;
    const int first = tile % tiles_per_row * positions;
    const int count = tile / tiles_per_row < p.rows ? p.output.length(row) - first : 0;
    if (count > 0) {
      const uint32_t stage = stages + slot * plan.stage_bytes();
      // The warps take whole MMAs of positions, and mask the inputs of those beyond.
      inputs.start(stage, row, first * p.stride - p.padding,
                   min(count, positions) * p.stride + (p.taps - 1) * p.dilation);
      outputs.start(stage + plan.input.bytes(), row, first, round_up(count, 16), first_column);
    }
    ptx::cp_async_commit_group();
    return min(count, positions);
  };

  int next = start_copy(part, !InputCopier::kInPlace), slot = 0;
  NarrowGradientWarp<typename Config::Math, plan.row_tiles, plan.column_tiles> warp(p, plan);
  for (uint32_t tile = part; tile < p.rows * tiles_per_row;
       tile += parts, slot ^= InputCopier::kInPlace) {
    const int count = next;
    if (count > 0) inputs.finish(stages), outputs.finish(stages + plan.input.bytes());
    __syncthreads();
    next = start_copy(tile + parts, slot ^ 1);
    warp.add(stages + slot * plan.stage_bytes(), count);
  }
  warp.add_up_splits(stages);
  const int64_t size = int64_t(p.taps * plan.input.channels + 1) * p.output.channels;
  warp.store(arguments.sums.data + (int64_t(instance) * parts + part) * size +
             first_group * outputs_per_group + first_column);
}

}  // namespace seqops::conv

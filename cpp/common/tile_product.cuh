// One block's tile of a matrix product on tensor cores: sum[M x N] = a[M x K] * b[N x K]'.
//
// Operands stream through a ring of shared-memory stages in 16-byte copies. The caller says where
// each copy comes from, which is how a convolution gathers its windows without building them.
#pragma once

#include <algorithm>

#include "common/math.cuh"
#include "common/wgmma.cuh"

namespace seqops {

// Sixteen bytes of an operand. Unless they are `real` they are zeros, and `from` is not read.
// A source with a `constant` other than 0 gives that word in place of what is real.
struct Copy {
  const void* from;
  bool real;
};

// Which of an operand's two axes is consecutive in memory.
enum class Along { kDepth, kExtent };

// One stage of one operand: kExtent rows of the product by kDepth steps of its sum. Its lines are
// cut into panels 128 bytes wide, whose 16-byte chunks are swizzled as wgmma expects.
template <class Element, int kExtent, int kDepth, int kThreads, Along kAlong>
struct OperandStage {
  static constexpr bool kByDepth = kAlong == Along::kDepth;
  static constexpr int kLines = kByDepth ? kExtent : kDepth;
  static constexpr int kLineChunks = (kByDepth ? kDepth : kExtent) / kWide<Element>;
  static constexpr int kPanelBytes = kLines * 128, kBytes = kLineChunks / 8 * kPanelBytes;
  static constexpr int kLinesPerPass = kThreads / kLineChunks;
  static constexpr int kCopies = kLines / kLinesPerPass;
  static_assert(kLineChunks % 8 == 0 && kLinesPerPass % 8 == 0 && kLines % kLinesPerPass == 0);

  __device__ static int offset(int line, int chunk) {
    // Single words of four lines are read together, and need two chunks each.
    const int swizzle = !kByDepth && sizeof(Element) == 4 ? line % 4 * 2 : line % 8;
    return chunk / 8 * kPanelBytes + line * 128 + (chunk % 8 ^ swizzle) * 16;
  }

  // A thread's copies all start at element `column()` of their lines.
  __device__ static int column() { return threadIdx.x % kLineChunks * kWide<Element>; }
  __device__ static int line(int copy) { return threadIdx.x / kLineChunks + copy * kLinesPerPass; }

  // `source.next()` moves on by a stage, and `source.at(copy)` gives a Copy.
  template <class Source>
  __device__ static void fill(uint32_t stage, Source& source) {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const auto [from, real] = source.at(copy);
      const uint32_t to =
          stage + offset(line(0), threadIdx.x % kLineChunks) + copy * kLinesPerPass * 128;
      if constexpr (requires { source.constant; }) {
        const uint32_t word = real ? source.constant : 0;
        if (source.constant) {
          ptx::store_shared(to, uint4{word, word, word, word});
          continue;
        }
      }
      ptx::copy_async(to, from, real);
    }
    source.next();
  }

  // The fragment for 16 rows from `row` and the 32 bytes of depth numbered `step`. Words x and z
  // belong to the first eight rows, y and w to the others.
  __device__ static uint4 fragment(uint32_t stage, int row, int step) {
    const int lane = threadIdx.x % 32;
    if constexpr (kByDepth) {
      return ptx::load_matrices(stage + offset(row + lane % 16, 2 * step + lane / 16));
    } else if constexpr (sizeof(Element) == 2) {
      return ptx::load_matrices_transposed(
          stage + offset(step * 16 + lane / 16 * 8 + lane % 8, row / 8 + lane / 8 % 2));
    } else {
      const auto word = [&](int deeper, int further) {
        const int at = row + lane / 4 + further;
        return ptx::load_shared<uint32_t>(stage + offset(step * 8 + lane % 4 + deeper, at / 4) +
                                          at % 4 * 4);
      };
      return {word(0, 0), word(0, 8), word(4, 0), word(4, 8)};
    }
  }

  // The same for wgmma, from a `row` that is a multiple of 64.
  __device__ static uint64_t descriptor(uint32_t stage, int row, int step) {
    const int start = kByDepth ? row * 128 + step * 32 : row / 64 * kPanelBytes + step * 16 * 128;
    return ptx::swizzled_matrix(stage + start, kByDepth ? 16 : kPanelBytes);
  }
};

// One warp's part of a tile on mma.sync: kTilesM x kTilesN pieces of 16 x 8.
template <class Math, class A, class B, int kM, int kN, bool kPrepared>
struct WarpSums {
  static constexpr int kWarpsN = kN / 32, kTilesM = kM * kWarpsN / 8 / 16, kTilesN = 4;
  const int first_m = threadIdx.x / 32 / kWarpsN * kTilesM * 16,
            first_n = threadIdx.x / 32 % kWarpsN * 32;
  float sum[kTilesM][kTilesN][4] = {};

  __device__ static uint4 ready(const uint4& fragment) {
    return kPrepared ? fragment : prepare_fragment<Math>(fragment);
  }

  // Calls `meanwhile` at the best time.
  template <class Function>
  __device__ void add(uint32_t a, uint32_t b, Function meanwhile) {
    meanwhile();
#pragma unroll(Math::kExact ? 1 : 4)
    for (int step = 0; step < 4; ++step) {
      uint4 fb[kTilesN / 2];
#pragma unroll
      for (int n = 0; n < kTilesN / 2; ++n) fb[n] = ready(B::fragment(b, first_n + 16 * n, step));
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        const uint4 fa = ready(A::fragment(a, first_m + 16 * m, step));
#pragma unroll
        for (int n = 0; n < kTilesN / 2; ++n) {
          Math::mma(sum[m][2 * n], fa, fb[n].x, fb[n].z);
          Math::mma(sum[m][2 * n + 1], fa, fb[n].y, fb[n].w);
        }
      }
    }
  }
  __device__ static void before_barrier() {}
  __device__ void finish() {}
};

// The same on Hopper's wgmma, where each of two warpgroups has 64 rows.
template <class Math, class A, class B, int kM, int kN, int kInFlight>
struct WarpgroupSums {
  static constexpr int kTilesM = 1, kTilesN = kN * kM / 128 / 8;
  const int group = __shfl_sync(ptx::kAllLanes, threadIdx.x / 128, 0);
  const int group_m = kM == 128 ? 64 * group : 0, first_m = group_m + threadIdx.x / 32 % 4 * 16;
  const int first_n = kM == 128 ? 0 : 64 * group;
  float sum[kTilesM][kTilesN][4] = {};

  template <class Function>
  __device__ void add(uint32_t a, uint32_t b, Function meanwhile) {
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma<typename Math::Element, !A::kByDepth, !B::kByDepth>(
          sum[0], A::descriptor(a, group_m, step), B::descriptor(b, first_n, step));
    }
    ptx::commit_products();
    meanwhile();
    ptx::await_products<kInFlight>();
  }
  __device__ void finish() {
    ptx::await_products<0>();
    ptx::compute_now(sum);
  }
  __device__ static void before_barrier() { ptx::publish_to_tensor_cores(); }
};

// kPrepared says that the operands have been through Math::prepare. Three stages fit every card,
// and leave it to a second block to keep the tensor cores busy. With more, one block does that
// alone.
template <class Math, int kM_, int kN_, Along kAlongA, Along kAlongB, bool kPrepared = false,
          int kStages = 3>
struct TileProduct {
  using Element = typename Math::Element;
  static constexpr int kM = kM_, kN = kN_, kThreads = 256;
  static constexpr int kDepth = 128 / sizeof(Element);
  using A = OperandStage<Element, kM, kDepth, kThreads, kAlongA>;
  using B = OperandStage<Element, kN, kDepth, kThreads, kAlongB>;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  static constexpr int kInFlight = kStages > 3, kAhead = kStages - 1 - kInFlight;
  static constexpr bool kOnWgmma =
      ptx::kHasWgmma && !Math::kExact && (sizeof(Element) == 2 || kPrepared);
  // The finished tile replaces the stages, as floats [kM][kSumStride].
  static constexpr int kSumStride = kN + 8;
  static constexpr int kSharedBytes = std::max(kStages * kStageBytes, kM * kSumStride * 4);
  static constexpr bool kSmall = kM * kN <= 128 * 64 && sizeof(Element) == 2;
  static constexpr int kBlocksAtOnce = kInFlight ? 1 : 2 + kSmall;

  // Sums over `stages` stages of depth, and returns the tile, visible to the whole block.
  template <class SourceA, class SourceB>
  __device__ static const float* run(int stages, SourceA a, SourceB b) {
    extern __shared__ __align__(1024) float tile[];
    const uint32_t shared = ptx::shared_address(tile);
    const auto fill = [&](int stage, int slot) {
      if (stage < stages) {
        A::fill(shared + slot * kStageBytes, a);
        B::fill(shared + slot * kStageBytes + A::kBytes, b);
      }
      ptx::commit_copies();
    };

    std::conditional_t<kOnWgmma, WarpgroupSums<Math, A, B, kM, kN, kInFlight>,
                       WarpSums<Math, A, B, kM, kN, kPrepared>>
        sums;
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) fill(stage, stage);
#pragma unroll 1
    for (int stage = 0, slot = 0, free = kAhead; stage < stages; ++stage) {
      ptx::await_copies<kAhead - 1>();
      sums.before_barrier();
      __syncthreads();
      const uint32_t at = shared + slot * kStageBytes;
      sums.add(at, at + A::kBytes, [&] { fill(stage + kAhead, free); });
      free = free + 1 == kStages ? 0 : free + 1;
      slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    sums.finish();

    __syncthreads();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < sums.kTilesM; ++m) {
#pragma unroll
      for (int n = 0; n < sums.kTilesN; ++n) {
        float* at = tile + (sums.first_m + 16 * m + lane / 4) * kSumStride + sums.first_n + 8 * n +
                    lane % 4 * 2;
        Pack<float, 2>::of(sums.sum[m][n]).store(at);
        Pack<float, 2>::of(sums.sum[m][n] + 2).store(at + 8 * kSumStride);
      }
    }
    __syncthreads();
    return tile;
  }
};

// A source for one operand of a plain row-major matrix of `extent` rows by `all_depth`. The tile
// starts at row `first` and at `depth`, and each stage is `step` further, which may be negative.
template <class Stage, class Element>
class MatrixSource {
 public:
  __device__ MatrixSource(const Element* matrix, int64_t stride, int first, int extent, int depth,
                          int all_depth, int step = 128 / sizeof(Element))
      : stride_(stride), step_(step) {
    const int line = (Stage::kByDepth ? first : depth) + Stage::line(0);
    const int column = (Stage::kByDepth ? depth : first) + Stage::column();
    at_ = matrix + line * stride + column;
    lines_ = (Stage::kByDepth ? extent : all_depth) - line;
    columns_ = (Stage::kByDepth ? all_depth : extent) - column;
  }

  __device__ Copy at(int copy) const {
    const int line = copy * Stage::kLinesPerPass;
    return {at_ + line * stride_, line < lines_ && columns_ > 0};
  }
  __device__ void next() {
    at_ += Stage::kByDepth ? step_ : step_ * stride_;
    (Stage::kByDepth ? columns_ : lines_) -= step_;
  }

 private:
  const Element* at_;
  int64_t stride_;
  int step_;
  int lines_, columns_;  // that are left, from the thread's first
};

}  // namespace seqops

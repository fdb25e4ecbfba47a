// One block's tile of a matrix product on tensor cores: sum[M x N] = a[M x K] * b[N x K]'.
//
// Operands stream through a ring of shared-memory stages in 16-byte copies. The caller says where
// each copy comes from, which is how a convolution gathers its windows without building them.
#pragma once

#include <algorithm>

#include "common/math.cuh"

namespace seqops {

// Which of an operand's two axes is consecutive in memory.
enum class Along { kDepth, kExtent };

// One stage of one operand: kExtent rows of the product by kDepth steps of its sum.
template <class Element, int kExtent, int kDepth, int kThreads, Along kAlong>
struct OperandStage {
  static constexpr bool kByDepth = kAlong == Along::kDepth;
  static constexpr int kLines = kByDepth ? kExtent : kDepth;
  static constexpr int kLineChunks = (kByDepth ? kDepth : kExtent) / kWide<Element>;
  // The padding spreads the lines that a fragment reads over all banks.
  static constexpr int kLineBytes = kLineChunks * 16 + (!kByDepth && sizeof(Element) == 4 ? 32 : 16);
  static constexpr int kBytes = kLines * kLineBytes;
  static constexpr int kLinesPerPass = kThreads / kLineChunks;
  static constexpr int kCopies = kLines / kLinesPerPass;
  static_assert(kThreads % kLineChunks == 0 && kLines % kLinesPerPass == 0);

  // A thread's copies all start at element `column()` of their lines.
  __device__ static int column() { return threadIdx.x % kLineChunks * kWide<Element>; }
  __device__ static int line(int copy) { return threadIdx.x / kLineChunks + copy * kLinesPerPass; }

  // `source.next()` moves on by a stage, and `source.at(copy)` is an address or null for zeros.
  template <class Source>
  __device__ static void fill(uint32_t stage, Source& source, const void* any_valid_address) {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const Element* from = source.at(copy);
      ptx::copy_async(stage + line(copy) * kLineBytes + column() * sizeof(Element),
                      from ? from : any_valid_address, from != nullptr);
    }
    source.next();
  }

  // The fragment for 16 rows from `row` and the 32 bytes of depth numbered `step`. Words x and z
  // belong to the first eight rows, y and w to the others.
  __device__ static uint4 fragment(const char* stage, int row, int step) {
    const int lane = threadIdx.x % 32;
    if constexpr (kByDepth) {
      return ptx::load_matrices(ptx::shared_address(stage) + (row + lane % 16) * kLineBytes +
                                step * 32 + lane / 16 * 16);
    } else if constexpr (sizeof(Element) == 2) {
      const int depth = step * 16 + lane / 16 * 8 + lane % 8;
      return ptx::load_matrices_transposed(ptx::shared_address(stage) + depth * kLineBytes +
                                           (row + lane / 8 % 2 * 8) * 2);
    } else {
      constexpr int kLineWords = kLineBytes / 4;
      const uint32_t* at = reinterpret_cast<const uint32_t*>(stage) +
                           (step * 8 + lane % 4) * kLineWords + row + lane / 4;
      return {at[0], at[8], at[4 * kLineWords], at[4 * kLineWords + 8]};
    }
  }
};

template <class Math, int kM_, int kN_, int kWarpsM, int kWarpsN, Along kAlongA, Along kAlongB>
struct TileProduct {
  using Element = typename Math::Element;
  static constexpr int kM = kM_, kN = kN_;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN;
  static constexpr int kDepth = 128 / sizeof(Element);
  using A = OperandStage<Element, kM, kDepth, kThreads, kAlongA>;
  using B = OperandStage<Element, kN, kDepth, kThreads, kAlongB>;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  // Some cards give a block only 99 KB.
  static constexpr int kStages = 3 * kStageBytes <= 99 * 1024 ? 3 : 2;
  // The finished tile replaces the stages, as floats [kM][kSumStride].
  static constexpr int kSumStride = kN + 8;
  static constexpr int kSharedBytes = std::max(kStages * kStageBytes, kM * kSumStride * 4);

  // Sums over `stages` stages of depth, and returns the tile, visible to the whole block.
  template <class SourceA, class SourceB>
  __device__ static const float* run(char* shared, int stages, SourceA a, SourceB b,
                                     const void* any_valid_address) {
    constexpr int kTilesM = kM / kWarpsM / 16, kTilesN = kN / kWarpsN / 16;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_m = warp / kWarpsN * kTilesM * 16, first_n = warp % kWarpsN * kTilesN * 16;
    const auto fill = [&](int stage) {
      if (stage < stages) {
        const uint32_t slot = ptx::shared_address(shared) + stage % kStages * kStageBytes;
        A::fill(slot, a, any_valid_address);
        B::fill(slot + A::kBytes, b, any_valid_address);
      }
      ptx::commit_copies();
    };

    float sum[kTilesM][2 * kTilesN][4] = {};
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fill(stage);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      ptx::await_copies<kStages - 2>();
      __syncthreads();
      fill(stage + kStages - 1);
      const char* slot = shared + stage % kStages * kStageBytes;
#pragma unroll(Math::kExact ? 1 : 4)
      for (int step = 0; step < 4; ++step) {
        uint4 fb[kTilesN];
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) {
          fb[n] = prepare_fragment<Math>(B::fragment(slot + A::kBytes, first_n + 16 * n, step));
        }
#pragma unroll
        for (int m = 0; m < kTilesM; ++m) {
          const uint4 fa = prepare_fragment<Math>(A::fragment(slot, first_m + 16 * m, step));
#pragma unroll
          for (int n = 0; n < kTilesN; ++n) {
            Math::mma(sum[m][2 * n], fa, fb[n].x, fb[n].z);
            Math::mma(sum[m][2 * n + 1], fa, fb[n].y, fb[n].w);
          }
        }
      }
    }

    __syncthreads();
    float* tile = reinterpret_cast<float*>(shared);
#pragma unroll
    for (int m = 0; m < kTilesM; ++m) {
#pragma unroll
      for (int n = 0; n < 2 * kTilesN; ++n) {
        float* at = tile + (first_m + 16 * m + lane / 4) * kSumStride + first_n + 8 * n + lane % 4 * 2;
        Pack<float, 2>::of(sum[m][n]).store(at);
        Pack<float, 2>::of(sum[m][n] + 2).store(at + 8 * kSumStride);
      }
    }
    __syncthreads();
    return tile;
  }
};

// A source for one operand of a plain row-major matrix. `first` is the tile's first row, and the
// depth runs from `depth` to `depth_end`.
template <class Stage, class Element>
struct MatrixSource {
  const Element* matrix;
  int64_t stride;
  int first, extent, depth, depth_end;

  __device__ const Element* at(int copy) const {
    const int line = (Stage::kByDepth ? first : depth) + Stage::line(copy);
    const int column = (Stage::kByDepth ? depth : first) + Stage::column();
    const bool inside = Stage::kByDepth ? line < extent && column < depth_end
                                        : line < depth_end && column < extent;
    return inside ? matrix + line * stride + column : nullptr;
  }
  __device__ void next() { depth += 128 / sizeof(Element); }
};

}  // namespace seqops

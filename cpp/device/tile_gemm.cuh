// One block's tile of a GEMM on tensor cores: acc[M x N] = a[M x K] * b[N x K]'.
//
// Operands stream through a ring of shared-memory stages in 16-byte copies. The caller says where
// each copy comes from, which is how a convolution gathers its windows without building them.
#pragma once

#include "device/accumulators.cuh"

namespace seqops {

// Sixteen bytes of an operand. Unless they are `real` they are zeros, and `from` is not read.
// A source with a `constant` other than 0 gives that word in place of what is real.
struct Copy {
  const void* from;
  bool real;
};

// A stage, and how a block's threads share out its copies.
template <class Element, int kRows, Major kMajor>
struct OperandStage : StageLayout<Element, kRows, kMajor> {
  using Layout = StageLayout<Element, kRows, kMajor>;
  using Layout::kLineChunks, Layout::kLines, Layout::offset;
  static constexpr int kLinesPerPass = kTileThreads / kLineChunks;
  static constexpr int kCopies = kLines / kLinesPerPass;
  static_assert(kLinesPerPass % 8 == 0 && kLines % kLinesPerPass == 0);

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
      ptx::cp_async(to, from, real);
    }
    source.next();
  }
};

template <class Math, int kN_, Major kMajorA, Major kMajorB>
struct TileGemm {
  using Element = typename Math::Element;
  static constexpr int kM = kTileM, kN = kN_, kThreads = kTileThreads, kStages = kTileStages;
  using A = OperandStage<Element, kM, kMajorA>;
  using B = OperandStage<Element, kN, kMajorB>;
  static constexpr int kK = A::kK;
  static constexpr int kSumStride = tile_stride(kN);
  static constexpr int kBlocksAtOnce = kN <= 64 && sizeof(Element) == 2 ? 3 : 2;

  // Accumulates over `stages` stages of K, and returns the tile, visible to the whole block. A
  // source `a` with a method `stay` copies all that it needs at once, and then gives each step's
  // Place.
  template <class SourceA, class SourceB>
  __device__ static const float* run(int stages, SourceA a, SourceB b) {
    extern __shared__ __align__(1024) float tile[];
    const uint32_t b_ring = ptx::shared_address(tile), a_ring = b_ring + kStages * B::kBytes;
    constexpr bool kStays = requires { a.stay(0); };
    if constexpr (kStays) a.stay(a_ring);
    const auto fill = [&](int stage, int slot) {
      if (stage < stages) {
        if constexpr (!kStays) A::fill(a_ring + slot * A::kBytes, a);
        B::fill(b_ring + slot * B::kBytes, b);
      }
      ptx::cp_async_commit_group();
    };

    std::conditional_t<kArchitecture.has_wgmma() && sizeof(Element) == 2,
                       WarpgroupAccumulators<Math, A, B, 0>,
                       WarpAccumulators<Math, A, B, 32, false>>
        accumulators;
    constexpr int kAhead = kStages - 1;
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) fill(stage, stage);
#pragma unroll 1
    for (int stage = 0, slot = 0, free = kAhead; stage < stages; ++stage) {
      ptx::cp_async_wait_group<kAhead - 1>();
      accumulators.before_barrier();
      __syncthreads();
      const auto fill_ahead = [&] { fill(stage + kAhead, free); };
      if constexpr (kStays) {
        accumulators.add(a, b_ring + slot * B::kBytes, fill_ahead);
      } else {
        accumulators.add(WholeStage{a_ring + slot * A::kBytes}, b_ring + slot * B::kBytes,
                         fill_ahead);
      }
      free = slot;
      slot = slot + 1 == kStages ? 0 : slot + 1;
    }
    accumulators.finish();

    __syncthreads();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int m = 0; m < accumulators.kTilesM; ++m) {
#pragma unroll
      for (int n = 0; n < accumulators.kTilesN; ++n) {
        float* at = tile + (accumulators.first_m + 16 * m + lane / 4) * kSumStride +
                    accumulators.first_n + 8 * n + lane % 4 * 2;
        Pack<float, 2>::of(accumulators.acc[m][n]).store(at);
        Pack<float, 2>::of(accumulators.acc[m][n] + 2).store(at + 8 * kSumStride);
      }
    }
    __syncthreads();
    return tile;
  }
};

}  // namespace seqops

// How 256 threads multiply one stage of operands in shared memory, on mma.sync or on wgmma:
// acc[M x N] += a[M x 128 bytes] * b[N x 128 bytes]'.
#pragma once

#include "device/math.cuh"
#include "device/tile_sizes.h"
#include "device/wgmma.cuh"

namespace seqops {

// Which of an operand's two axes is consecutive in memory.
enum class Major { kK, kMN };

// Where 32 bytes of an operand's K lie: in `stage`, `step` times that far along K, and
// with the rows of the GEMM moved down by `shift`.
struct Place {
  uint32_t stage;
  int step, shift;
};

// The places of an operand that is one stage.
struct WholeStage {
  uint32_t stage;
  __device__ Place operator()(int step) const { return {stage, step, 0}; }
};

// One stage of one operand, for kRows rows of the GEMM. Its lines are cut into panels
// kLineBytes wide, whose 16-byte chunks are swizzled as wgmma expects.
template <class Element_, int kRows_, Major kMajor>
struct StageLayout {
  using Element = Element_;
  static constexpr bool kKMajor = kMajor == Major::kK;
  static constexpr int kRows = kRows_, kK = kLineBytes / sizeof(Element);
  static constexpr int kLines = kKMajor ? kRows : kK;
  static constexpr int kLineChunks = (kKMajor ? kK : kRows) / kWide<Element>;
  static constexpr int kPanelBytes = kLines * kLineBytes, kBytes = kLineChunks / 8 * kPanelBytes;
  static_assert(kLineChunks % 8 == 0);

  __device__ static int offset(int line, int chunk) {
    // Single words of four lines are read together, and need two chunks each.
    const int swizzle = !kKMajor && sizeof(Element) == 4 ? (line & 3) * 2 : line & 7;
    return chunk / 8 * kPanelBytes + line * kLineBytes + (chunk % 8 ^ swizzle) * 16;
  }

  // The fragment for 16 rows from `row`. Words x and z belong to the first eight rows, y and w to
  // the others.
  __device__ static uint4 fragment(Place place, int row) {
    const auto [stage, step, shift] = place;
    const int lane = threadIdx.x % 32;
    if constexpr (kKMajor) {
      return ptx::ldmatrix(stage + offset(row + shift + lane % 16, 2 * step + lane / 16 & 7));
    } else if constexpr (sizeof(Element) == 2) {
      return ptx::ldmatrix_trans(
          stage + offset(step * 16 + lane / 16 * 8 + lane % 8, row / 8 + lane / 8 % 2));
    } else {
      const auto word = [&](int deeper, int further) {
        const int at = row + lane / 4 + further;
        return ptx::load_shared<uint32_t>(
            place.stage + offset(place.step * 8 + lane % 4 + deeper, at / 4) + at % 4 * 4);
      };
      return {word(0, 0), word(0, 8), word(4, 0), word(4, 8)};
    }
  }

  // The same for wgmma, from a `row` that is a multiple of 64. The swizzle goes by the address, so
  // any shift will do.
  __device__ static uint64_t descriptor(Place place, int row) {
    const auto [stage, step, shift] = place;
    const int start = kKMajor ? (row + shift) * kLineBytes + step * 32
                              : row / 64 * kPanelBytes + step * 16 * kLineBytes;
    return ptx::matrix_descriptor(stage + start, kKMajor ? 16 : kPanelBytes);
  }
};

// One warp's part of a tile on mma.sync: kTilesM x kTilesN pieces of 16 x 8. kPrepared says that
// the operands have been through Math::prepare.
template <class Math, class A, class B, int kWarpColumns, bool kPrepared>
struct WarpAccumulators {
  static constexpr int kWarpsN = B::kRows / kWarpColumns;
  static constexpr int kTilesM = A::kRows * kWarpsN / 8 / 16, kTilesN = kWarpColumns / 8;
  const int first_m = threadIdx.x / 32 / kWarpsN * kTilesM * 16,
            first_n = threadIdx.x / 32 % kWarpsN * kWarpColumns;
  float acc[kTilesM][kTilesN][4] = {};

  __device__ static uint4 ready(const uint4& fragment) {
    return kPrepared ? fragment : prepare_fragment<Math>(fragment);
  }

  // Whether all the rows that this warp helps with lie at or beyond `rows`.
  __device__ bool idle(int rows) const { return first_m >= rows; }

  // Asks `a` for its four places in turn, and calls `meanwhile` at the best time.
  template <class Places, class Function>
  __device__ void add(Places&& a, uint32_t b, Function meanwhile) {
    meanwhile();
#pragma unroll(Math::kExact ? 1 : 4)
    for (int step = 0; step < 4; ++step) {
      const Place place = a(step);
      uint4 fb[kTilesN / 2];
#pragma unroll
      for (int n = 0; n < kTilesN / 2; ++n) fb[n] = ready(B::fragment({b, step}, first_n + 16 * n));
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        const uint4 fa = ready(A::fragment(place, first_m + 16 * m));
#pragma unroll
        for (int n = 0; n < kTilesN / 2; ++n) {
          Math::mma(acc[m][2 * n], fa, fb[n].x, fb[n].z);
          Math::mma(acc[m][2 * n + 1], fa, fb[n].y, fb[n].w);
        }
      }
    }
  }
  __device__ static void before_barrier() {}
  __device__ void finish() {}
};

// The same on Hopper's wgmma, where each of two warpgroups has 64 rows. After `add`, the last
// kInFlight stages may still be being read.
template <class Math, class A, class B, int kInFlight>
struct WarpgroupAccumulators {
  static_assert(A::kRows == 128);
  static constexpr int kTilesM = 1, kTilesN = B::kRows / 8, first_n = 0;
  const int group_m = 64 * ptx::uniform(threadIdx.x / 128);
  const int first_m = group_m + threadIdx.x / 32 % 4 * 16;
  float acc[kTilesM][kTilesN][4] = {};

  __device__ bool idle(int rows) const { return group_m >= rows; }

  template <class Places, class Function>
  __device__ void add(Places&& a, uint32_t b, Function meanwhile) {
    uint64_t matrices[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) matrices[step] = A::descriptor(a(step), group_m);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma<typename Math::Element, !A::kKMajor, !B::kKMajor>(
          acc[0], matrices[step], B::descriptor({b, step}, first_n));
    }
    ptx::wgmma_commit_group();
    meanwhile();
    ptx::wgmma_wait_group<kInFlight>();
  }
  __device__ void finish() {
    ptx::wgmma_wait_group<0>();
    ptx::compute_now(acc);
  }
  __device__ static void before_barrier() { ptx::fence_proxy_async_shared(); }
};

}  // namespace seqops

// Named wrappers for Hopper's warpgroup MMAs (wgmma), with both operands in shared memory.
#pragma once

#include "device/pack.cuh"

namespace seqops::ptx {

// Describes a matrix of swizzled 128-byte lines, whose panels lie `panel_bytes` apart.
__device__ inline uint64_t matrix_descriptor(uint32_t address, int panel_bytes) {
  constexpr uint64_t kEightLines = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3ffff) / 16 | uint64_t(panel_bytes / 16) << 16 | kEightLines << 32 |
         kSwizzle128 << 62;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kStillPending>
__device__ inline void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// The operands of 4, 8, 12 and 16 tiles of accumulators.
#define SEQOPS_NAMES_4 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SEQOPS_NAMES_8 \
  SEQOPS_NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SEQOPS_NAMES_12 \
  SEQOPS_NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SEQOPS_NAMES_16 \
  SEQOPS_NAMES_12 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SEQOPS_TILE(i) "+f"(acc[i][0]), "+f"(acc[i][1]), "+f"(acc[i][2]), "+f"(acc[i][3])
#define SEQOPS_TILES(i) SEQOPS_TILE(i), SEQOPS_TILE(i + 1), SEQOPS_TILE(i + 2), SEQOPS_TILE(i + 3)
#define SEQOPS_ACCUMULATORS_4 SEQOPS_TILES(0)
#define SEQOPS_ACCUMULATORS_8 SEQOPS_ACCUMULATORS_4, SEQOPS_TILES(4)
#define SEQOPS_ACCUMULATORS_12 SEQOPS_ACCUMULATORS_8, SEQOPS_TILES(8)
#define SEQOPS_ACCUMULATORS_16 SEQOPS_ACCUMULATORS_12, SEQOPS_TILES(12)

#define SEQOPS_WGMMA(tiles, shape, matrices, transposes)                       \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" SEQOPS_NAMES_##tiles \
               "}, " matrices ", 1, 1, 1" transposes ";"                       \
               : SEQOPS_ACCUMULATORS_##tiles                                   \
               : "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB))

// Starts acc[64 x 8 * tiles] += a * b', over 32 bytes of K. A transposed operand's lines run
// across K rather than along it.
#define SEQOPS_DEFINE_WGMMA(tiles, shape, matrices, transposes)                  \
  template <class Element, int kTransposeA, int kTransposeB>                     \
  __device__ inline void wgmma(float (&acc)[tiles][4], uint64_t a, uint64_t b) { \
    if constexpr (std::is_same_v<Element, Float16>) {                            \
      SEQOPS_WGMMA(tiles, shape "k16.f32.f16.f16", matrices, transposes);        \
    } else if constexpr (sizeof(Element) == 2) {                                 \
      SEQOPS_WGMMA(tiles, shape "k16.f32.bf16.bf16", matrices, transposes);      \
    } else {                                                                     \
      static_assert(!kTransposeA && !kTransposeB);                               \
      SEQOPS_WGMMA(tiles, shape "k8.f32.tf32.tf32", matrices, "");               \
    }                                                                            \
  }
SEQOPS_DEFINE_WGMMA(4, "m64n32", "%16, %17", ", %18, %19")
SEQOPS_DEFINE_WGMMA(8, "m64n64", "%32, %33", ", %34, %35")
SEQOPS_DEFINE_WGMMA(12, "m64n96", "%48, %49", ", %50, %51")
SEQOPS_DEFINE_WGMMA(16, "m64n128", "%64, %65", ", %66, %67")

}  // namespace seqops::ptx

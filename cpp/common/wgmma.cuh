// Named wrappers for Hopper's warpgroup products, with both operands in shared memory.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace seqops::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#define SEQOPS_WGMMA_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kHasWgmma = false;
#define SEQOPS_WGMMA_ASM(...)
#endif

// Describes a matrix of swizzled 128-byte lines, whose panels lie `panel_bytes` apart.
__device__ inline uint64_t swizzled_matrix(uint32_t address, int panel_bytes) {
  constexpr uint64_t kEightLines = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3ffff) / 16 | uint64_t(panel_bytes / 16) << 16 | kEightLines << 32 |
         kSwizzle128 << 62;
}

// Each thread calls this between writing shared memory and the barrier before a product.
__device__ inline void publish_to_tensor_cores() {
  SEQOPS_WGMMA_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}
__device__ inline void begin_products() {
  SEQOPS_WGMMA_ASM("wgmma.fence.sync.aligned;" :: : "memory");
}
__device__ inline void commit_products() {
  SEQOPS_WGMMA_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}
template <int kStillPending>
__device__ inline void await_products() {
  SEQOPS_WGMMA_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

#define SEQOPS_FIRST_32                                    \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SEQOPS_NEXT_32                                                \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SEQOPS_4(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define SEQOPS_32(i)                                                               \
  SEQOPS_4(i), SEQOPS_4(i + 1), SEQOPS_4(i + 2), SEQOPS_4(i + 3), SEQOPS_4(i + 4), \
      SEQOPS_4(i + 5), SEQOPS_4(i + 6), SEQOPS_4(i + 7)
#define SEQOPS_WGMMA(types, transposes_32, transposes_64)                                     \
  if constexpr (kTiles == 8) {                                                                \
    SEQOPS_WGMMA_ASM("wgmma.mma_async.sync.aligned.m64n64" types " {" SEQOPS_FIRST_32         \
                     "}, %32, %33, 1, 1, 1" transposes_32 ";" : SEQOPS_32(0) : "l"(a),        \
                     "l"(b), "n"(kTransposeA), "n"(kTransposeB));                             \
  } else {                                                                                    \
    SEQOPS_WGMMA_ASM("wgmma.mma_async.sync.aligned.m64n128" types                             \
                     " {" SEQOPS_FIRST_32 SEQOPS_NEXT_32 "}, %64, %65, 1, 1, 1" transposes_64 \
                     ";" : SEQOPS_32(0),                                                      \
                     SEQOPS_32(8) : "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB));      \
  }

// Starts sum[64 x 8 * kTiles] += a * b', over a depth of 32 bytes. A transposed operand's lines run
// across the depth rather than along it.
template <class Element, int kTransposeA, int kTransposeB, int kTiles>
__device__ inline void wgmma(float (&sum)[kTiles][4], uint64_t a, uint64_t b) {
  static_assert(kTiles == 8 || kTiles == 16);
  if constexpr (std::is_same_v<Element, __half>) {
    SEQOPS_WGMMA("k16.f32.f16.f16", ", %34, %35", ", %66, %67")
  } else if constexpr (sizeof(Element) == 2) {
    SEQOPS_WGMMA("k16.f32.bf16.bf16", ", %34, %35", ", %66, %67")
  } else {
    static_assert(!kTransposeA && !kTransposeB);
    SEQOPS_WGMMA("k8.f32.tf32.tf32", "", "")
  }
}

#undef SEQOPS_WGMMA
#undef SEQOPS_32
#undef SEQOPS_4
#undef SEQOPS_NEXT_32
#undef SEQOPS_FIRST_32
#undef SEQOPS_WGMMA_ASM

}  // namespace seqops::ptx

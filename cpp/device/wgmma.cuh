// Named wrappers for Hopper's warpgroup MMAs (wgmma).
#pragma once

#include "device/pack.cuh"

namespace seqops::ptx {

// Describes a matrix of swizzled 128-byte lines, whose panels lie `panel_bytes` apart.
__device__ inline uint64_t matrix_descriptor(uint32_t address, int panel_bytes) {
  constexpr uint64_t kEightLines = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3ffff) / 16 | uint64_t(panel_bytes / 16) << 16 | kEightLines << 32 |
         kSwizzle128 << 62;
}

// The matrix that lies `bytes` further on.
__device__ inline uint64_t moved(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32 << 32 | uint32_t(descriptor) + bytes / 16;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kStillPending>
__device__ inline void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// The operands of some tiles of accumulators.
#define SEQOPS_NAMES_1 "%0,%1,%2,%3"
#define SEQOPS_NAMES_2 SEQOPS_NAMES_1 ",%4,%5,%6,%7"
#define SEQOPS_NAMES_3 SEQOPS_NAMES_2 ",%8,%9,%10,%11"
#define SEQOPS_NAMES_4 SEQOPS_NAMES_3 ",%12,%13,%14,%15"
#define SEQOPS_NAMES_6 SEQOPS_NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SEQOPS_NAMES_8 SEQOPS_NAMES_6 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SEQOPS_NAMES_10 SEQOPS_NAMES_8 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SEQOPS_NAMES_12 SEQOPS_NAMES_10 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SEQOPS_NAMES_14 SEQOPS_NAMES_12 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SEQOPS_NAMES_16 SEQOPS_NAMES_14 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SEQOPS_NAMES_18 SEQOPS_NAMES_16 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SEQOPS_NAMES_20 SEQOPS_NAMES_18 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SEQOPS_NAMES_22 SEQOPS_NAMES_20 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SEQOPS_NAMES_24 SEQOPS_NAMES_22 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SEQOPS_NAMES_26 SEQOPS_NAMES_24 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SEQOPS_NAMES_28 SEQOPS_NAMES_26 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SEQOPS_NAMES_30 SEQOPS_NAMES_28 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SEQOPS_NAMES_32 SEQOPS_NAMES_30 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SEQOPS_TILE(i) "+f"(acc[i][0]), "+f"(acc[i][1]), "+f"(acc[i][2]), "+f"(acc[i][3])
#define SEQOPS_ACCUMULATORS_1 SEQOPS_TILE(0)
#define SEQOPS_ACCUMULATORS_2 SEQOPS_ACCUMULATORS_1, SEQOPS_TILE(1)
#define SEQOPS_ACCUMULATORS_3 SEQOPS_ACCUMULATORS_2, SEQOPS_TILE(2)
#define SEQOPS_ACCUMULATORS_4 SEQOPS_ACCUMULATORS_3, SEQOPS_TILE(3)
#define SEQOPS_ACCUMULATORS_6 SEQOPS_ACCUMULATORS_4, SEQOPS_TILE(4), SEQOPS_TILE(5)
#define SEQOPS_ACCUMULATORS_8 SEQOPS_ACCUMULATORS_6, SEQOPS_TILE(6), SEQOPS_TILE(7)
#define SEQOPS_ACCUMULATORS_10 SEQOPS_ACCUMULATORS_8, SEQOPS_TILE(8), SEQOPS_TILE(9)
#define SEQOPS_ACCUMULATORS_12 SEQOPS_ACCUMULATORS_10, SEQOPS_TILE(10), SEQOPS_TILE(11)
#define SEQOPS_ACCUMULATORS_14 SEQOPS_ACCUMULATORS_12, SEQOPS_TILE(12), SEQOPS_TILE(13)
#define SEQOPS_ACCUMULATORS_16 SEQOPS_ACCUMULATORS_14, SEQOPS_TILE(14), SEQOPS_TILE(15)
#define SEQOPS_ACCUMULATORS_18 SEQOPS_ACCUMULATORS_16, SEQOPS_TILE(16), SEQOPS_TILE(17)
#define SEQOPS_ACCUMULATORS_20 SEQOPS_ACCUMULATORS_18, SEQOPS_TILE(18), SEQOPS_TILE(19)
#define SEQOPS_ACCUMULATORS_22 SEQOPS_ACCUMULATORS_20, SEQOPS_TILE(20), SEQOPS_TILE(21)
#define SEQOPS_ACCUMULATORS_24 SEQOPS_ACCUMULATORS_22, SEQOPS_TILE(22), SEQOPS_TILE(23)
#define SEQOPS_ACCUMULATORS_26 SEQOPS_ACCUMULATORS_24, SEQOPS_TILE(24), SEQOPS_TILE(25)
#define SEQOPS_ACCUMULATORS_28 SEQOPS_ACCUMULATORS_26, SEQOPS_TILE(26), SEQOPS_TILE(27)
#define SEQOPS_ACCUMULATORS_30 SEQOPS_ACCUMULATORS_28, SEQOPS_TILE(28), SEQOPS_TILE(29)
#define SEQOPS_ACCUMULATORS_32 SEQOPS_ACCUMULATORS_30, SEQOPS_TILE(30), SEQOPS_TILE(31)

#define SEQOPS_WGMMA_OF(tiles, shape, matrices, transposes, ...)               \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" SEQOPS_NAMES_##tiles \
               "}, " matrices ", 1, 1" transposes ";"                          \
               : SEQOPS_ACCUMULATORS_##tiles                                   \
               : __VA_ARGS__)

#define SEQOPS_WGMMA(tiles, shape, matrices, transposes, ...)                             \
  if constexpr (std::is_same_v<Element, Float16>) {                                       \
    SEQOPS_WGMMA_OF(tiles, shape "k16.f32.f16.f16", matrices, transposes, __VA_ARGS__);   \
  } else if constexpr (sizeof(Element) == 2) {                                            \
    SEQOPS_WGMMA_OF(tiles, shape "k16.f32.bf16.bf16", matrices, transposes, __VA_ARGS__); \
  } else {                                                                                \
    SEQOPS_WGMMA_OF(tiles, shape "k8.f32.tf32.tf32", matrices, "", __VA_ARGS__);          \
  }

// Starts acc[64 x 8 * tiles] += a * b', over 32 bytes of K. A transposed operand's lines run
// across K rather than along it. Without kAdds, what `acc` held is ignored.
#define SEQOPS_DEFINE_WGMMA(tiles, shape, matrices, transposes)                       \
  template <class Element, int kTransposeA, int kTransposeB, bool kAdds = true>       \
  __device__ inline void wgmma(float (&acc)[tiles][4], uint64_t a, uint64_t b) {      \
    static_assert(sizeof(Element) == 2 || (!kTransposeA && !kTransposeB));            \
    SEQOPS_WGMMA(tiles, shape, matrices, transposes, "l"(a), "l"(b), "n"(int(kAdds)), \
                 "n"(kTransposeA), "n"(kTransposeB))                                  \
  }
SEQOPS_DEFINE_WGMMA(1, "m64n8", "%4, %5, %6", ", %7, %8")
SEQOPS_DEFINE_WGMMA(2, "m64n16", "%8, %9, %10", ", %11, %12")
SEQOPS_DEFINE_WGMMA(3, "m64n24", "%12, %13, %14", ", %15, %16")
SEQOPS_DEFINE_WGMMA(4, "m64n32", "%16, %17, %18", ", %19, %20")
SEQOPS_DEFINE_WGMMA(6, "m64n48", "%24, %25, %26", ", %27, %28")
SEQOPS_DEFINE_WGMMA(8, "m64n64", "%32, %33, %34", ", %35, %36")
SEQOPS_DEFINE_WGMMA(10, "m64n80", "%40, %41, %42", ", %43, %44")
SEQOPS_DEFINE_WGMMA(12, "m64n96", "%48, %49, %50", ", %51, %52")
SEQOPS_DEFINE_WGMMA(14, "m64n112", "%56, %57, %58", ", %59, %60")
SEQOPS_DEFINE_WGMMA(16, "m64n128", "%64, %65, %66", ", %67, %68")
SEQOPS_DEFINE_WGMMA(18, "m64n144", "%72, %73, %74", ", %75, %76")
SEQOPS_DEFINE_WGMMA(20, "m64n160", "%80, %81, %82", ", %83, %84")
SEQOPS_DEFINE_WGMMA(22, "m64n176", "%88, %89, %90", ", %91, %92")
SEQOPS_DEFINE_WGMMA(24, "m64n192", "%96, %97, %98", ", %99, %100")
SEQOPS_DEFINE_WGMMA(26, "m64n208", "%104, %105, %106", ", %107, %108")
SEQOPS_DEFINE_WGMMA(28, "m64n224", "%112, %113, %114", ", %115, %116")
SEQOPS_DEFINE_WGMMA(30, "m64n240", "%120, %121, %122", ", %123, %124")
SEQOPS_DEFINE_WGMMA(32, "m64n256", "%128, %129, %130", ", %131, %132")

// The same with `a` in registers, where each warp holds its 16 rows as for mma.sync.
#define SEQOPS_DEFINE_HELD_WGMMA(tiles, shape, matrices)                                        \
  template <class Element, bool kAdds>                                                          \
  __device__ inline void wgmma(float (&acc)[tiles][4], const uint4& a, uint64_t b) {            \
    SEQOPS_WGMMA(tiles, shape, matrices, ", 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), \
                 "n"(int(kAdds)))                                                               \
  }
SEQOPS_DEFINE_HELD_WGMMA(1, "m64n8", "{%4,%5,%6,%7}, %8, %9")
SEQOPS_DEFINE_HELD_WGMMA(2, "m64n16", "{%8,%9,%10,%11}, %12, %13")
SEQOPS_DEFINE_HELD_WGMMA(3, "m64n24", "{%12,%13,%14,%15}, %16, %17")
SEQOPS_DEFINE_HELD_WGMMA(4, "m64n32", "{%16,%17,%18,%19}, %20, %21")

}  // namespace seqops::ptx

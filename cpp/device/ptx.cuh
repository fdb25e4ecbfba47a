// Named wrappers for the PTX that the kernels use. Shared-memory addresses are 32-bit.
#pragma once

#include "device/common.h"

namespace seqops {

// The card whose code this is. Tests run other cards' code on Hopper, so no kernel may look at
// __CUDA_ARCH__.
constexpr Architecture kArchitecture{SEQOPS_ARCHITECTURE};

}  // namespace seqops

namespace seqops::ptx {

constexpr unsigned kAllLanes = 0xffffffffu;

// True in one lane of a whole warp.
__device__ inline bool elect() {
  uint32_t chosen = threadIdx.x % 32 == 0;
  if constexpr (kArchitecture.has_tma()) {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(chosen));
  }
  return chosen;
}

// Arithmetic

__device__ inline float sum_over_warp(float sum) {
#pragma unroll
  for (int apart = 16; apart > 0; apart /= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
  return sum;
}

__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// What a tensor core drops when it reads `bits` as TF32. Volatile, so that the compiler does not
// hoist it out of a loop and keep a second copy of every weight.
__device__ inline uint32_t tf32_remainder(uint32_t bits) {
  uint32_t rest;
  asm volatile("{ .reg .b32 kept; and.b32 kept, %1, 0xffffe000; sub.f32 %0, %1, kept; }"
               : "=r"(rest)
               : "r"(bits));
  return rest;
}

// Makes the compiler keep `value` in a register, where it might compute it again inside a loop.
template <class T>
__device__ inline T kept(T value) {
  return __shfl_sync(__activemask(), value, threadIdx.x % 32);
}

// Tells the compiler that a whole warp has the same `value`, which may then go in a uniform
// register.
__device__ inline uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Makes the compiler compute `value` here and as one piece, where it might spread the terms over
// its uses, or hoist them out of a loop into registers of their own.
__device__ inline uint32_t settled(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline char* settled(char* global) {
  asm volatile("" : "+l"(global));
  return global;
}

// Makes the compiler add offsets to this global pointer, where it might start again from its terms.
// Unlike a `settled` one, it may be computed ahead of a loop.
template <class T>
__device__ inline T* base_pointer(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Keeps the compiler from moving the work for a struct of floats past a wait that follows.
template <class Floats>
__device__ inline void compute_now(Floats& values) {
#pragma unroll
  for (int i = 0; i < sizeof(Floats) / 4; ++i) {
    asm volatile("" : "+f"(reinterpret_cast<float*>(&values)[i]));
  }
}

// The same for ptxas, which moves arithmetic past any barrier unless a store depends on it. This
// store never happens, if `zero` is a zero that the compiler does not know.
template <class Floats>
__device__ inline void finish_before_barrier(const Floats& values, uint32_t zero) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Floats) / 4; ++i)
    bits ^= __float_as_uint(reinterpret_cast<const float*>(&values)[i]);
  asm volatile(
      "{ .reg .pred never; setp.ne.u32 never, %0, 0; @never st.shared.b32 [%0], %0; }" ::"r"(bits &
                                                                                             zero)
      : "memory");
}

// Tensor cores: acc[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]'

#define SEQOPS_DEFINE_MMA(name, instruction)                                               \
  __device__ inline void name(float (&acc)[4], const uint4& a, uint32_t b0, uint32_t b1) { \
    asm(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"               \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                       \
  }
SEQOPS_DEFINE_MMA(mma_bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
SEQOPS_DEFINE_MMA(mma_f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
SEQOPS_DEFINE_MMA(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
#undef SEQOPS_DEFINE_MMA

// The A operand whose first eight rows hold only the low halves of two words, and whose others the
// high halves. Volatile, so that the compiler keeps the two words rather than all four.
__device__ inline uint4 split_halves(uint32_t first, uint32_t second) {
  uint4 a;
  asm volatile(
      "and.b32 %0, %4, 0xffff; and.b32 %1, %4, 0xffff0000; and.b32 %2, %5, 0xffff; and.b32 %3, %5, "
      "0xffff0000;"
      : "=&r"(a.x), "=&r"(a.y), "=&r"(a.z), "=&r"(a.w)
      : "r"(first), "r"(second));
  return a;
}

// Shared memory

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// A value of any type, in accesses as wide as its alignment. Unlike a pointer's, these addresses
// can be kept in a register: the compiler would rebuild a pointer from a special register.
template <class T>
__device__ inline T load_shared(uint32_t address) {
  T value;
#pragma unroll
  for (int at = 0; at < sizeof(T); at += alignof(T)) {
    uint16_t* h = reinterpret_cast<uint16_t*>(&value) + at / 2;
    uint32_t* w = reinterpret_cast<uint32_t*>(h);
    if constexpr (alignof(T) == 2) {
      asm volatile("ld.shared.b16 %0, [%1];" : "=h"(*h) : "r"(address + at) : "memory");
    } else if constexpr (alignof(T) == 4) {
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w[0]) : "r"(address + at) : "memory");
    } else if constexpr (alignof(T) == 8) {
      asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
                   : "=r"(w[0]), "=r"(w[1])
                   : "r"(address + at)
                   : "memory");
    } else {
      asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(address + at)
                   : "memory");
    }
  }
  return value;
}

template <class T>
__device__ inline void store_shared(uint32_t address, const T& value) {
#pragma unroll
  for (int at = 0; at < sizeof(T); at += alignof(T)) {
    const uint16_t* h = reinterpret_cast<const uint16_t*>(&value) + at / 2;
    const uint32_t* w = reinterpret_cast<const uint32_t*>(h);
    if constexpr (alignof(T) == 2) {
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(address + at), "h"(*h) : "memory");
    } else if constexpr (alignof(T) == 4) {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + at), "r"(w[0]) : "memory");
    } else if constexpr (alignof(T) == 8) {
      asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(address + at), "r"(w[0]), "r"(w[1])
                   : "memory");
    } else {
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address + at), "r"(w[0]),
                   "r"(w[1]), "r"(w[2]), "r"(w[3])
                   : "memory");
    }
  }
}

// Four 8 x 16-byte matrices. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline uint4 ldmatrix(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

__device__ inline uint4 ldmatrix_trans(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

// Transposes an 8 x 16-byte matrix, which lies in the warp as `ldmatrix` leaves it.
__device__ inline uint32_t movmatrix_trans(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Follows each wait and hand-over. With delays switched on, one call in eight sleeps for up to
// 16 µs, many times a step of a recurrence, so that whatever is ordered only by luck goes wrong.
__device__ inline void random_delay() {
#if SEQOPS_WITH_DELAYS
  const uint32_t noise = uint32_t(clock()) * 0x9e3779b1u;
  __nanosleep(noise >> 29 ? 0 : noise >> 15);
#endif
}

// Global memory

// Starts copying to shared memory. Writes zeros instead unless `real`. Only 16 bytes go past L1.
template <int kBytes = 16>
__device__ inline void cp_async(uint32_t to, const void* from, bool real = true) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                 "r"(real ? kBytes : 0), "n"(kBytes)
                 : "memory");
  }
}

// The same for 16 bytes, which also brings the 256 around them into L2.
__device__ inline void cp_async_and_prefetch(uint32_t to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

// Copies only the first `bytes` of 16, and writes zeros for the rest.
__device__ inline void cp_async_first(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

__device__ inline void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillPending>
__device__ inline void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
  random_delay();
}

// A store under a predicate. Around an ordinary one the compiler would branch, and then could not
// schedule it among the other work.
#define SEQOPS_STORE_IF(instruction, ...)                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" instruction \
               "; }" ::"r"(uint32_t(wanted)),                                   \
               "l"(static_cast<char*>(to) + at), __VA_ARGS__)
template <class T>
__device__ inline void store_global_if(bool wanted, void* to, const T& value) {
#pragma unroll
  for (int at = 0; at < sizeof(T); at += alignof(T)) {
    const uint16_t* h = reinterpret_cast<const uint16_t*>(&value) + at / 2;
    const uint32_t* w = reinterpret_cast<const uint32_t*>(h);
    if constexpr (alignof(T) == 2) {
      SEQOPS_STORE_IF(".b16 [%1], %2", "h"(*h));
    } else if constexpr (alignof(T) == 4) {
      SEQOPS_STORE_IF(".b32 [%1], %2", "r"(w[0]));
    } else if constexpr (alignof(T) == 8) {
      SEQOPS_STORE_IF(".v2.b32 [%1], {%2,%3}", "r"(w[0]), "r"(w[1]));
    } else {
      SEQOPS_STORE_IF(".v4.b32 [%1], {%2,%3,%4,%5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    }
  }
}
#undef SEQOPS_STORE_IF

__device__ inline void prefetch_to_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Sixteen bytes that another block may be reading or writing. They move as one.
__device__ inline void st_relaxed_b128(void* to, const uint32_t (&w)[4]) {
  asm volatile(
      "{ .reg .b64 a, b; .reg .b128 all; mov.b64 a, {%1,%2}; mov.b64 b, {%3,%4};"
      " mov.b128 all, {a,b}; st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
      "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
      : "memory");
}

__device__ inline void ld_relaxed_b128(uint32_t (&w)[4], const void* from) {
  asm volatile(
      "{ .reg .b64 a, b; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
      " mov.b128 {a,b}, all; mov.b64 {%0,%1}, a; mov.b64 {%2,%3}, b; }"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
      : "l"(from)
      : "memory");
}

// From Hopper on.
__device__ inline void add_to_global(float* to, float4 terms) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(terms.x),
               "f"(terms.y), "f"(terms.z), "f"(terms.w)
               : "memory");
}

// Named barriers, for `threads` of a block

__device__ inline void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  random_delay();
}

// racecheck does not know that an arrival orders memory, so code for it waits there too.
__device__ inline void bar_arrive(int id, int threads) {
#if SEQOPS_FOR_RACECHECK
  bar_sync(id, threads);
#else
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
  random_delay();
#endif
}

// Unlike `bar_sync`, for threads that wait at different places in the code.
__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  random_delay();
}

// Counters in global memory. Whoever sees a count also sees what was written before it was raised.

__device__ inline void raise_counter(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Once for a whole warp. With a branch around one lane, the compiler would make the lanes meet
// again in every turn of a loop nearby.
__device__ inline void raise_counter_as_warp(uint32_t* counter) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %1, 0; bar.warp.sync 0xffffffff; fence.acq_rel.gpu;"
      " @p red.relaxed.gpu.global.add.u32 [%0], 1; }" ::"l"(counter),
      "r"(threadIdx.x % 32)
      : "memory");
}

// The count may wrap around.
__device__ inline void await_counter(const uint32_t* counter, uint32_t count) {
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (int32_t(seen - count) < 0);
  random_delay();
}

// mbarriers in shared memory. A phase ends after a set number of arrivals, and from Hopper on also
// waits for any bytes that were announced.

__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

// A whole warp calls this, which counts as kWarpArrivals. racecheck does not know that one lane can
// arrive for the others.
constexpr int kWarpArrivals = SEQOPS_FOR_RACECHECK ? 32 : 1;

__device__ inline void mbarrier_arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  if (SEQOPS_FOR_RACECHECK || elect()) mbarrier_arrive(barrier);
}

// On a barrier anywhere in the cluster, whose address comes from `mapa`.
__device__ inline void mbarrier_arrive_at(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The same under a predicate, which unlike a branch may stand between wgmmas.
__device__ inline void mbarrier_arrive_at(uint32_t barrier, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(uint32_t(wanted))
      : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#define SEQOPS_SPIN(test, then)                               \
  asm volatile("{ .reg .pred done; again: mbarrier." test     \
               ".shared.b64 done, [%0], %1;"                  \
               " @!done bra again; " then "}" ::"r"(barrier), \
               "r"(parity)                                    \
               : "memory")

__device__ inline void mbarrier_wait(uint32_t barrier, int parity) {
  if constexpr (kArchitecture.number >= 90) {
    SEQOPS_SPIN("try_wait.parity", "");
  } else {
    SEQOPS_SPIN("test_wait.parity", "");
  }
  random_delay();
}

// The same for shared memory that other blocks of the cluster wrote. A plain acquire at that scope
// also invalidates L1. From PTX 8.6 on, a fence can be limited to shared memory, and then only
// waits for the loads that the thread has in flight.
__device__ inline void mbarrier_wait_cluster(uint32_t barrier, int parity) {
  if constexpr (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208) {
    SEQOPS_SPIN("try_wait.parity.relaxed.cluster",
                "fence.acquire.sync_restrict::shared::cluster.cluster;");
  } else {
    SEQOPS_SPIN("try_wait.parity.acquire.cluster", "");
  }
  random_delay();
}
#undef SEQOPS_SPIN

// TMA and wgmma reach memory through the async proxy. These fences order a thread's own accesses
// before theirs.

__device__ inline void fence_proxy_async_global() {
  if constexpr (kArchitecture.has_tma()) asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void fence_proxy_async_shared() {
  if constexpr (kArchitecture.has_tma())
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A whole warp starts copying `bytes` to shared memory, by TMA or else by cp.async. That counts as
// kBulkArrivals on `barrier`.
constexpr int kBulkArrivals = kArchitecture.has_tma() ? 1 : 32;

__device__ inline void cp_async_bulk(uint32_t to, const char* from, int bytes, uint32_t barrier) {
  if constexpr (kArchitecture.has_tma()) {
    if (elect()) {
      mbarrier_arrive_expect_tx(barrier, bytes);
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(to),
          "l"(from), "r"(bytes), "r"(barrier)
          : "memory");
    }
    __syncwarp();
  } else {
#pragma unroll 8
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) cp_async(to + at, from + at);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }
}

// Programmatic dependent launch. A kernel that was launched to start early may begin once every
// block of the kernel before has called `launch_dependents`, or has ended.

__device__ inline void launch_dependents() {
  if constexpr (kArchitecture.has_early_start()) asm volatile("griddepcontrol.launch_dependents;");
}

// Waits for all of the kernel before, and for its writes.
__device__ inline void await_previous_kernel() {
  if constexpr (kArchitecture.has_early_start()) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Clusters

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same shared-memory address in the cluster's block `rank`.
__device__ inline uint32_t mapa(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores into another block of the cluster, and counts the bytes on that block's barrier.
#define SEQOPS_ST_ASYNC(type, values, ...)                                                        \
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" type " [%0], " values \
               ", [%1];" ::"r"(to),                                                               \
               "r"(barrier), __VA_ARGS__                                                          \
               : "memory")
template <int kWords>
__device__ inline void st_async(uint32_t to, const uint32_t (&w)[kWords], uint32_t barrier) {
  if constexpr (kWords == 1) {
    SEQOPS_ST_ASYNC(".b32", "%2", "r"(w[0]));
  } else if constexpr (kWords == 2) {
    SEQOPS_ST_ASYNC(".v2.b32", "{%2,%3}", "r"(w[0]), "r"(w[1]));
  } else {
    SEQOPS_ST_ASYNC(".v4.b32", "{%2,%3,%4,%5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}
#undef SEQOPS_ST_ASYNC

// Moves registers between the warpgroups of a block. All four warps of a group must call it.
template <int kCount>
__device__ inline void setmaxnreg_inc() {
  if constexpr (kArchitecture.has_setmaxnreg())
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void setmaxnreg_dec() {
  if constexpr (kArchitecture.has_setmaxnreg())
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Either of them, for a block that was launched with kAtLaunch.
template <int kAtLaunch, int kCount>
__device__ inline void setmaxnreg() {
  if constexpr (kCount > kAtLaunch) setmaxnreg_inc<kCount>();
  if constexpr (kCount <= kAtLaunch) setmaxnreg_dec<kCount>();
}

}  // namespace seqops::ptx

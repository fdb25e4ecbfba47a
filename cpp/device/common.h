// What kernels and their launchers both need. Every `.h` that NVRTC reads is host code too.
#pragma once

#ifdef __CUDACC_RTC__
#include "device/standard_library.cuh"
#else
#include <algorithm>
#include <cstdint>

struct alignas(8) float2 {
  float x, y;
};
#endif

namespace seqops {

// A compute capability, as 10 * major + minor, and what the kernels use of it.
struct Architecture {
  int number;

  constexpr bool has_clusters() const { return number >= 90; }
  constexpr bool has_early_start() const { return number == 90; }
  constexpr bool has_wgmma() const { return number == 90; }
  // Hopper and the data centre's Blackwell, whose cubins are made for `sm_90a` and the like.
  constexpr bool is_specific() const { return number >= 90 && number < 110; }
  constexpr bool has_setmaxnreg() const { return is_specific(); }
  constexpr bool has_tma() const { return is_specific(); }
  // Whether cp.async moves an aligned 16 bytes as one. PTX does not promise it, so this holds only
  // where tests have shown it.
  constexpr bool has_atomic_cp_async() const { return number == 90; }
};

// An element type together with the way it is multiplied.
enum class Format { kBfloat16, kFloat16, kTensorFloat32, kFloat32 };

constexpr int element_bytes(Format format) {
  return format == Format::kBfloat16 || format == Format::kFloat16 ? 2 : 4;
}

// The widest access that a thread can make.
constexpr int kVectorBytes = 16;

constexpr int vector_width(Format format) { return kVectorBytes / element_bytes(format); }

// The widest access that `bytes` are a multiple of.
constexpr int access_bytes(int bytes) {
  return bytes % kVectorBytes ? bytes & -bytes : kVectorBytes;
}

template <class A, class B>
constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Reads a number as digits of mixed bases, the fastest first: a block's place in a flat grid.
struct Digits {
  uint32_t rest;
  constexpr int take(uint32_t base) {
    const uint32_t digit = rest % base;
    rest /= base;
    return int(digit);
  }
};

}  // namespace seqops

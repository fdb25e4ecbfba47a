// How each number format is multiplied on tensor cores.
//
// Counted in 32-bit words, the fragments of all four formats have one layout, so a kernel that
// counts K in bytes serves them all. `prepare` readies a word of an operand for `mma`.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"

namespace seqops {

struct Bfloat16Math {
  using Element = Bfloat16;
  static constexpr bool kExact = false;
  __device__ static uint32_t prepare(uint32_t word) { return word; }
  __device__ static void mma(float (&acc)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    ptx::mma_bf16(acc, a, b0, b1);
  }
};

struct Float16Math {
  using Element = Float16;
  static constexpr bool kExact = false;
  __device__ static uint32_t prepare(uint32_t word) { return word; }
  __device__ static void mma(float (&acc)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    ptx::mma_f16(acc, a, b0, b1);
  }
};

struct TensorFloat32Math {
  using Element = float;
  static constexpr bool kExact = false;
  // Left alone, the tensor core would truncate, which shrinks every product.
  __device__ static uint32_t prepare(uint32_t word) {
    // Half a place, on average. It costs a third of exact rounding, and keeps TF32 values as they
    // are.
    return __float_as_uint(__uint_as_float(word) * 1.000352f);
  }
  __device__ static void mma(float (&acc)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    ptx::mma_tf32(acc, a, b0, b1);
  }
};

// Float32 accuracy from three TF32 products: each operand is its TF32 part plus a remainder.
//
// An infinite operand makes the remainders' products NaN. kKeepsInfinity, at some cost in speed,
// swaps that NaN for a finite number, so that the third product alone decides the result.
template <bool kKeepsInfinity>
struct ThreePassMath {
  using Element = float;
  static constexpr bool kExact = true;
  __device__ static uint32_t prepare(uint32_t word) { return word; }
  __device__ static void mma(float (&acc)[4], const uint4& a, uint32_t b0, uint32_t b1) {
    const auto rest = ptx::tf32_remainder;
    float part[4] = {};
    ptx::mma_tf32(part, {rest(a.x), rest(a.y), rest(a.z), rest(a.w)}, b0, b1);
    ptx::mma_tf32(part, a, rest(b0), rest(b1));
    if constexpr (kKeepsInfinity) {
#pragma unroll
      for (float& value : part) value = fmaxf(value, -FLT_MAX);
    }
    ptx::mma_tf32(part, a, b0, b1);
    // Tensor cores round their sums toward zero, so the long sum is kept outside them.
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += part[i];
  }
};

template <class Math, int kCount>
__device__ inline Pack<typename Math::Element, kCount> as_operand(const float (&values)[kCount]) {
  auto pack = Pack<typename Math::Element, kCount>::of(values);
#pragma unroll
  for (auto& word : pack.words) word = Math::prepare(word);
  return pack;
}

template <class Math>
__device__ inline uint4 prepare_fragment(const uint4& f) {
  return {Math::prepare(f.x), Math::prepare(f.y), Math::prepare(f.z), Math::prepare(f.w)};
}

}  // namespace seqops

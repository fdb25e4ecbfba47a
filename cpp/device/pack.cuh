// The 16-bit number types, and a few consecutive elements that move as one access.
//
// CUDA's own types would need the toolkit's headers at run time, and longer to compile than most
// of the kernels.
#pragma once

#include "device/common.h"

namespace seqops {

// `pair` rounds two floats into one word, and `element` reads either half of a word.
struct Bfloat16Encoding {
  __device__ static uint32_t pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  __device__ static float element(uint32_t word, bool high) {
    return __uint_as_float(high ? word & 0xffff0000u : word << 16);
  }
};

struct Float16Encoding {
  __device__ static uint32_t pair(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  __device__ static float element(uint32_t word, bool high) {
    uint16_t halves[2];
    float value;
    asm("mov.b32 {%0,%1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(high ? halves[1] : halves[0]));
    return value;
  }
};

template <class Encoding>
struct Half : Encoding {
  uint16_t bits;

  Half() = default;
  // A lone conversion would go through a slower unit.
  __device__ explicit Half(float value) : bits(Encoding::pair(value, value)) {}
  __device__ explicit operator float() const { return Encoding::element(bits, false); }
};

using Bfloat16 = Half<Bfloat16Encoding>;
using Float16 = Half<Float16Encoding>;

// Holds raw words, so that nothing waits for a load until an element is read.
template <class T, int kCount>
struct alignas(access_bytes(sizeof(T) * kCount)) Pack {
  using Word = std::conditional_t<sizeof(T) * kCount % 4 == 0, uint32_t, uint16_t>;
  static constexpr int kWords = sizeof(T) * kCount / sizeof(Word);
  Word words[kWords];

  __device__ static Pack load(const void* from) { return *static_cast<const Pack*>(from); }
  __device__ void store(void* to) const { *static_cast<Pack*>(to) = *this; }

  __device__ static Pack of(const float* values) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (std::is_same_v<T, float>) {
        pack.words[w] = __float_as_uint(values[w]);
      } else if constexpr (sizeof(Word) == 2) {
        pack.words[w] = T(values[w]).bits;
      } else {
        pack.words[w] = T::pair(values[2 * w], values[2 * w + 1]);
      }
    }
    return pack;
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (sizeof(Word) == 2) {
      return T::element(words[i], false);
    } else {
      return T::element(words[i / 2], i % 2);
    }
  }

  __device__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
  }
};

// Elements in the widest access.
template <class T>
constexpr int kWide = kVectorBytes / sizeof(T);

template <class T>
using WidePack = Pack<T, kWide<T>>;

template <class T, int kCount>
__device__ inline void store_as(T* to, const float (&values)[kCount]) {
  Pack<T, kCount>::of(values).store(to);
}

template <class T, int kCount>
__device__ inline void load_into(float (&values)[kCount], const T* from) {
  Pack<T, kCount>::load(from).unpack(values);
}

}  // namespace seqops

// A few consecutive elements that move as one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "host/launch.h"

namespace seqops {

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
        // A lone conversion would go through a slower unit.
        const float twice[] = {values[w], values[w]};
        pack.words[w] = Word(Pack<T, 2>::of(twice).words[0]);
      } else if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[2 * w], values[2 * w + 1]);
        pack.words[w] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * w], values[2 * w + 1]);
        pack.words[w] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    return pack;
  }

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (sizeof(Word) == 2) {
      return float(reinterpret_cast<const T&>(words[i]));
    } else if constexpr (std::is_same_v<T, __half>) {
      const __half2 pair = reinterpret_cast<const __half2&>(words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  }

  __device__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
  }
};

// Elements in the widest access, 16 bytes.
template <class T>
constexpr int kWide = 16 / sizeof(T);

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

// What every convolution kernel does with a finished sum: bias, activation, mask and store.
#pragma once

#include "conv/kernels/arguments.h"
#include "device/math.cuh"

namespace seqops::conv {

// The same pass, with its activation known to the compiler.
template <Activation kActivation>
__device__ inline Pass specialised(Pass pass) {
  pass.activation = kActivation;
  return pass;
}

template <bool kExact>
__device__ inline float sigmoid(float x) {
  return kExact ? 1.f / (1.f + expf(-x)) : ptx::reciprocal(1.f + ptx::exp2(x * -1.44269504f));
}

template <bool kExact, int kCount>
__device__ inline void activate(Activation activation, float (&values)[kCount]) {
  const auto each = [&](auto function) {
#pragma unroll
    for (float& value : values) value = function(value);
  };
  if (activation == Activation::kSilu) return each([](float x) { return x * sigmoid<kExact>(x); });
  if (activation == Activation::kRelu) return each([](float x) { return x < 0.f ? 0.f : x; });
  each([](float x) { return x * normcdff(x); });
}

// Not inlined: it is long, and its caller is unrolled many times.
__device__ __noinline__ inline float gelu_slope(float x) {
  return fmaf(x * 0.39894228f, expf(-0.5f * x * x), normcdff(x));
}

// Turns the gradients of an activation's outputs into those of its inputs `x`.
template <bool kExact, int kCount>
__device__ inline void through(Activation activation, const float (&x)[kCount],
                               float (&gradients)[kCount]) {
  const auto each = [&](auto slope) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gradients[i] *= slope(x[i]);
  };
  if (activation == Activation::kRelu) {
    // Selected, not multiplied: not even an infinite gradient passes a unit that is off.
#pragma unroll
    for (int i = 0; i < kCount; ++i) gradients[i] = x[i] > 0.f ? gradients[i] : 0.f;
    return;
  }
  if (activation == Activation::kGelu) return each([](float x) { return gelu_slope(x); });
  each([](float x) {
    const float s = sigmoid<kExact>(x);
    return s * fmaf(x, 1.f - s, 1.f);
  });
}

// Calls `store(array)` with `sums` as they go into that array: `data`, or the one that is saved.
template <class Element, int kCount, class Store>
__device__ __forceinline__ void activate_and_store(const Pass& pass, void* data,
                                                   float (&sums)[kCount], Store store) {
  if (pass.activation != Activation::kNone) {
    if (pass.before_activation) store(static_cast<Element*>(pass.before_activation));
    activate<sizeof(Element) == 4>(pass.activation, sums);
  }
  store(static_cast<Element*>(data));
}

// Stores `sums`, which include the bias, at offset `at`; or zeros, if that lies in the padding.
template <class Element, int kCount>
__device__ inline void finish(const Pass& pass, void* data, int64_t at, bool inside,
                              float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) sum = inside ? sum : 0.f;
  activate_and_store<Element>(pass, data, sums,
                              [&](Element* array) { store_as(array + at, sums); });
}

}  // namespace seqops::conv

// A probability as mantissa * 2^exponent, with the exponent an integer held in a float.
//
// In log space a float loses digits as it grows, and long inputs lose their gradient. This keeps
// float32's relative precision at any size, and a sum costs one exp2 and no logarithm.
#pragma once

#include "device/ptx.cuh"

namespace seqops::ctc {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.69314718f;

struct Scaled {
  float mantissa, exponent;

  // Zero is a finite exponent, so that no difference is NaN, and 2^30 of them can be added.
  static constexpr float kZeroExponent = -1e28f;
  __device__ static Scaled zero() { return {1.f, kZeroExponent}; }
  __device__ static Scaled one() { return {1.f, 0.f}; }

  __device__ static Scaled from_log(float x) {
    const float binary = x * kLog2E < kZeroExponent ? kZeroExponent : x * kLog2E;
    const float whole = rintf(binary);
    return {ptx::exp2(binary - whole), whole};
  }
  __device__ static Scaled load(const float2& pair) { return {pair.x, pair.y}; }
  __device__ float2 pair() const { return {mantissa, exponent}; }

  __device__ bool is_zero() const { return exponent < kZeroExponent / 2 && !isnan(mantissa); }
  __device__ float log() const {
    return is_zero() ? -INFINITY : fmaf(exponent, kLn2, logf(mantissa));
  }

  // Brings the mantissa back to [0.75, 1.5). Sums and products let it drift, by a factor of at
  // most 4.3 a frame. It multiplies rather than masks, so that NaN stays NaN.
  __device__ Scaled normalised() const {
    const int shift = (__float_as_int(mantissa) - 0x3f400000) >> 23;
    return {mantissa * __int_as_float((127 - shift) << 23), exponent + float(shift)};
  }
};

__device__ inline Scaled operator*(Scaled a, Scaled b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}

__device__ inline Scaled operator+(Scaled a, Scaled b) {
  const float gap = a.exponent - b.exponent, down = ptx::exp2(-fabsf(gap));
  const bool first = gap >= 0.f;
  return {fmaf(first ? b.mantissa : a.mantissa, down, first ? a.mantissa : b.mantissa),
          fmaxf(a.exponent, b.exponent)};
}

}  // namespace seqops::ctc

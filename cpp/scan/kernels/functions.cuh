// JAX's elementwise primitives, by their names and with their results for NaN and at the edges.
#pragma once

#include "device/ptx.cuh"

namespace seqops::scan {

// kApproximates takes the GPU's quick instructions. The backward pass still needs the true tanh, as
// its slope is 1 - tanh^2, but it computes that off the critical path.
template <bool kApproximates, bool kBackward>
struct Functions {
#define SEQOPS_UNARY(name, result) \
  __device__ static float name(float x) { return result; }
  SEQOPS_UNARY(abs, fabsf(x))
  SEQOPS_UNARY(acos, acosf(x))
  SEQOPS_UNARY(acosh, acoshf(x))
  SEQOPS_UNARY(asin, asinf(x))
  SEQOPS_UNARY(asinh, asinhf(x))
  SEQOPS_UNARY(atan, atanf(x))
  SEQOPS_UNARY(atanh, atanhf(x))
  SEQOPS_UNARY(cbrt, cbrtf(x))
  SEQOPS_UNARY(ceil, ceilf(x))
  SEQOPS_UNARY(cos, cosf(x))
  SEQOPS_UNARY(cosh, coshf(x))
  SEQOPS_UNARY(erf, erff(x))
  SEQOPS_UNARY(erfc, erfcf(x))
  SEQOPS_UNARY(exp, kApproximates ? ptx::exp2(x * 1.44269504f) : expf(x))
  SEQOPS_UNARY(exp2, kApproximates ? ptx::exp2(x) : exp2f(x))
  SEQOPS_UNARY(expm1, expm1f(x))
  SEQOPS_UNARY(floor, floorf(x))
  SEQOPS_UNARY(log, logf(x))
  SEQOPS_UNARY(log1p, log1pf(x))
  SEQOPS_UNARY(logistic, div(1.f, 1.f + exp(-x)))
  SEQOPS_UNARY(neg, -x)
  SEQOPS_UNARY(rsqrt, rsqrtf(x))
  SEQOPS_UNARY(sign, x > 0.f ? 1.f : x < 0.f ? -1.f : x)
  SEQOPS_UNARY(sin, sinf(x))
  SEQOPS_UNARY(sinh, sinhf(x))
  SEQOPS_UNARY(sqrt, sqrtf(x))
  SEQOPS_UNARY(tan, tanf(x))
  SEQOPS_UNARY(tanh, kApproximates && !kBackward ? ptx::tanh(x) : tanhf(x))
#undef SEQOPS_UNARY

  __device__ static float add(float a, float b) { return a + b; }
  __device__ static float sub(float a, float b) { return a - b; }
  __device__ static float mul(float a, float b) { return a * b; }
  __device__ static float div(float a, float b) {
    return kApproximates ? a * ptx::reciprocal(b) : a / b;
  }
  __device__ static float rem(float a, float b) { return fmodf(a, b); }
  __device__ static float atan2(float a, float b) { return atan2f(a, b); }
  __device__ static float pow(float a, float b) { return powf(a, b); }
  __device__ static float pow(float a, int b) { return powf(a, float(b)); }
  __device__ static bool is_finite(float x) { return fabsf(x) < INFINITY; }

  template <bool kToEven>
  __device__ static float round(float x) {
    return kToEven ? rintf(x) : roundf(x);
  }

  // Integers wrap around, and dividing one by zero gives what XLA gives.
  __device__ static int add(int a, int b) { return uint32_t(a) + uint32_t(b); }
  __device__ static int sub(int a, int b) { return uint32_t(a) - uint32_t(b); }
  __device__ static int mul(int a, int b) { return uint32_t(a) * uint32_t(b); }
  __device__ static int div(int a, int b) { return b == 0 ? -1 : b == -1 ? neg(a) : a / b; }
  __device__ static int rem(int a, int b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
  __device__ static int neg(int x) { return sub(0, x); }
  __device__ static int abs(int x) { return x < 0 ? neg(x) : x; }
  __device__ static int sign(int x) { return (x > 0) - (x < 0); }
  __device__ static int bitwise_not(int x) { return ~x; }
  __device__ static bool bitwise_not(bool x) { return !x; }

#define SEQOPS_BINARY(Result, name, result) \
  template <class T>                        \
  __device__ static Result name(T a, T b) { \
    return result;                          \
  }
  SEQOPS_BINARY(T, max, a > b || a != a ? a : b)
  SEQOPS_BINARY(T, min, a < b || a != a ? a : b)
  SEQOPS_BINARY(T, bitwise_and, a& b)
  SEQOPS_BINARY(T, bitwise_or, a | b)
  SEQOPS_BINARY(T, bitwise_xor, a ^ b)
  SEQOPS_BINARY(bool, eq, a == b)
  SEQOPS_BINARY(bool, ne, a != b)
  SEQOPS_BINARY(bool, lt, a < b)
  SEQOPS_BINARY(bool, le, a <= b)
  SEQOPS_BINARY(bool, gt, a > b)
  SEQOPS_BINARY(bool, ge, a >= b)
#undef SEQOPS_BINARY

  template <class T>
  __device__ static T clamp(T least, T x, T most) {
    return min(max(x, least), most);
  }

  template <class T>
  __device__ static T square(T x) {
    return mul(x, x);
  }

  template <int kPower, class T>
  __device__ static T integer_pow(T x) {
    if constexpr (kPower < 0) {
      return div(T(1), integer_pow<-kPower>(x));
    } else if constexpr (kPower < 2) {
      return kPower ? x : T(1);
    } else {
      const T even = square(integer_pow<kPower / 2>(x));
      return kPower % 2 ? mul(even, x) : even;
    }
  }

  template <class T, class... Others>
  __device__ static T select_n(int which, T first, Others... others) {
    int index = 0;
    ((first = which >= ++index ? others : first), ...);
    return first;
  }

  template <class T>
  __device__ static float to_float(T x) {
    return x;
  }
  template <class T>
  __device__ static bool to_bool(T x) {
    return x != T(0);
  }
  __device__ static int to_int(int x) { return x; }
  __device__ static int to_int(float x) { return __float2int_rz(x); }

  // A value of any type as a float, and back.
  __device__ static float keep(float x) { return x; }
  __device__ static float keep(int x) { return __int_as_float(x); }
  template <class T>
  __device__ static T kept(float x) {
    if constexpr (std::is_same_v<T, float>) {
      return x;
    } else {
      return __float_as_int(x);
    }
  }
};

}  // namespace seqops::scan

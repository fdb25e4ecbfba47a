// Stands in for the real header, with what cpp/scan/kernels/functions.cuh needs on a CPU.
#pragma once

#include <math.h>
#include <stdint.h>

#include <type_traits>

#define __device__
#define __forceinline__ inline

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline int __float2int_rz(float x) { return x != x ? 0 : fmin(fmax(x, INT32_MIN), INT32_MAX); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace seqops::ptx {
inline float exp2(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float tanh(float x) { return tanhf(x); }
}  // namespace seqops::ptx

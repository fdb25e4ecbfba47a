// The arguments and launchers of the convolution kernels.
//
// A convolution relates a near side [G, B, T, C] (its input) and a far side (its output): far
// position t meets near position t * stride + k * dilation - padding through tap k. The forward
// kernels go from near to far. The transposed ones go back, and so serve both the input's gradient
// and the transposed convolution. Weights are [G, K, near channels / bands, far channels], where a
// band is one of the convolution's own groups.
#pragma once

#include <algorithm>

#include "common/launch.h"

namespace seqops::conv {

enum class Activation { kNone, kRelu, kSilu, kGelu };

struct Side {
  void* data;
  int steps, channels;
  const int32_t* lengths;  // [G, B], or null. Beyond a length, reads and writes are zero.

  constexpr int length(int64_t row) const {
    return lengths ? std::clamp(lengths[row], 0, steps) : steps;
  }
};

struct Problem {
  Format format;
  int groups, rows;
  int taps, stride, dilation, padding, bands;
  Side near, far;
  // [G, B, far steps], or null: the first near position that each far position may meet.
  const int32_t* starts;
};

// One pass from one side to the other.
struct Pass {
  bool transposed;
  const void* weights;
  const float* bias;  // [G, channels written], or null
  Activation activation;
  void* before_activation;  // like the side written, or null
};

// The gradients of weights and bias, as `slices` partial sums that XLA adds up.
struct WeightSums {
  int slices;
  float* data;  // [G, slices, K * near channels / bands + 1, far channels], the bias last
};

// For a kernel that moves `width` channels of both sides, the weights and the bias at a time.
inline void require_aligned_channels(const Problem& p, const Pass& pass, int width) {
  require_aligned(width * element_bytes(p.format),
                  {p.near.data, p.far.data, pass.weights, pass.before_activation});
  require_aligned(width * sizeof(float), {pass.bias});
}

// On tensor cores. Each band's channels must fill whole 16-byte accesses.
void run_dense(const Problem& problem, const Pass& pass, cudaStream_t stream);
void dense_weight_sums(const Problem& problem, const WeightSums& sums, cudaStream_t stream);

// The forward pass whose gradients are wanted, and where its near side's gradient goes.
struct NearGradient {
  Pass pass;
  void* data;  // or null, if it is not wanted
};

// For one channel per band. `depthwise_gradients` can go back through the pass's activation, whose
// input it computes again, given a stride of 1, at most 4 taps and a multiple of 4 channels.
void run_depthwise(const Problem& problem, const Pass& pass, cudaStream_t stream);
void depthwise_gradients(const Problem& problem, const WeightSums& sums, const NearGradient& near,
                         cudaStream_t stream);

// Forward only, for one band, a window of at most 64 bytes, and far channels as for `run_dense`.
void run_shallow(const Problem& problem, const Pass& pass, cudaStream_t stream);

// For a few near channels, which the tensor cores cannot gather. The far side holds each position's
// window [K, near channels], then zeros. The transposed pass adds the windows back up.
void run_windows(const Problem& problem, const Pass& pass, cudaStream_t stream);

}  // namespace seqops::conv

// The arguments and launchers of the convolution kernels.
//
// A convolution relates an input side [G, B, T, C] of G instances to an output side:
// output position t meets input position t * stride + k * dilation - padding through tap k. The
// forward kernels go from input to output. The transposed ones go back, and so serve both the
// input's gradient and the transposed convolution. Weights are [G, K, input channels / groups,
// output channels].
#pragma once

#include <algorithm>

#include "host/launch.h"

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
  int instances, rows;
  int taps, stride, dilation, padding, groups;
  Side input, output;
  // [G, B, output steps], or null: the first input position that each output position may meet.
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

// The gradients of weights and bias, as `splits` partial sums that XLA adds up.
struct WeightSums {
  int splits;
  float* data;  // [G, splits, K * input channels / groups + 1, output channels], the bias last
};

// For a kernel that moves `width` channels of both sides, the weights and the bias at a time.
inline void require_aligned_channels(const Problem& p, const Pass& pass, int width) {
  require_aligned(width * element_bytes(p.format),
                  {p.input.data, p.output.data, pass.weights, pass.before_activation});
  require_aligned(width * sizeof(float), {pass.bias});
}

// On tensor cores. Each group's channels must fill whole 16-byte accesses.
void run_dense(const Problem& problem, const Pass& pass, cudaStream_t stream);
void dense_weight_sums(const Problem& problem, const WeightSums& sums, cudaStream_t stream);

// The forward pass whose gradients are wanted, and where its input side's gradient goes.
struct InputGradient {
  Pass pass;
  void* data;  // or null, if it is not wanted
};

// For one channel per group. `depthwise_gradients` can go back through the pass's activation, whose
// input it computes again, given a stride of 1, at most 4 taps and a multiple of 4 channels.
void run_depthwise(const Problem& problem, const Pass& pass, cudaStream_t stream);
void depthwise_gradients(const Problem& problem, const WeightSums& sums, const InputGradient& input,
                         cudaStream_t stream);

// Forward only, for one group, a window of at most 64 bytes, and output channels as for
// `run_dense`.
void run_shallow(const Problem& problem, const Pass& pass, cudaStream_t stream);

// For a few input channels, which the tensor cores cannot gather. The output side holds each
// position's window [K, input channels], then zeros. The transposed pass adds the windows back up.
void run_im2col(const Problem& problem, const Pass& pass, cudaStream_t stream);

}  // namespace seqops::conv

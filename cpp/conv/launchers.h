// Launches the convolution kernels, and tells Python what they can take.
#pragma once

#include "conv/kernels/arguments.h"
#include "host/stream.h"

namespace seqops::conv {

inline Layer layer_of(const Problem& p) {
  return {p.taps,
          p.stride,
          p.dilation,
          p.groups,
          p.input.channels / p.groups,
          p.output.channels / p.groups,
          p.output.channels_first};
}

// Layers of 16 bits without starts, if they fit.
inline bool may_be_narrow(const Problem& p) { return element_bytes(p.format) == 2 && !p.starts; }
bool fits_narrow(const Layer& layer, bool transposed);
void run_narrow(const Problem& problem, const Pass& pass, Stream& stream);
// The blocks that one split of the weight gradient takes, or 0 if it does not fit.
int narrow_weight_blocks(const Layer& layer);
void narrow_weight_sums(const Problem& problem, const WeightSums& sums, Stream& stream);

// On tensor cores. Each group's channels must fill whole vectors, unless the narrow kernels fit.
void run_dense(const Problem& problem, const Pass& pass, Stream& stream);
void dense_weight_sums(const Problem& problem, const WeightSums& sums, Stream& stream);
// The blocks that one split of one group's weight gradient takes.
int64_t dense_weight_blocks(int weight_rows, int columns, bool starts);

// For one channel per group.
void run_depthwise(const Problem& problem, const Pass& pass, Stream& stream);
void depthwise_gradients(const GradientArguments& arguments, Stream& stream);
bool fits_depthwise(int stride, int dilation);
// Whether `depthwise_gradients` can go back through an activation, whose input it computes again.
bool fuses_activation(int taps, int stride, int channels);
// About how many blocks one split of the weight gradient takes, if two run on an SM at once.
int64_t depthwise_weight_blocks(int taps, int channels, int element_bytes);

// What those two call for data that is channels first.
void run_channels_first_depthwise(const Problem& problem, const Pass& pass, Stream& stream);
void channels_first_depthwise_gradients(const GradientArguments& arguments, Stream& stream);
bool fits_channels_first_depthwise(int taps, int stride, int dilation, int padding);
int64_t channels_first_weight_blocks(int taps, int channels);

// Forward only, and for one group.
void run_shallow(const Problem& problem, const Pass& pass, Stream& stream);
bool fits_shallow(int64_t window_bytes, int64_t output_bytes);

// For a few input channels, which the tensor cores cannot gather. The output side holds each
// position's window [K, input channels], then zeros. The transposed pass adds the windows back up.
void run_im2col(const Problem& problem, const Pass& pass, Stream& stream);

inline std::string activation_name(const Pass& pass) {
  return enumerator("conv::Activation", pass.activation);
}

// For a kernel that moves `width` channels of both sides, the weights and the bias at a time.
inline void require_aligned_channels(const Problem& p, const Pass& pass, int width,
                                     const Stream& stream) {
  stream.require_aligned(width * element_bytes(p.format),
                         {p.input.data, p.output.data, pass.weights, pass.before_activation});
  stream.require_aligned(width * sizeof(float), {pass.bias});
}

}  // namespace seqops::conv

// The arguments of the convolution kernels, and the sizes that their launchers need.
//
// A convolution relates an input side [G, B, T, C] of G instances to an output side:
// output position t meets input position t * stride + k * dilation - padding through tap k. The
// forward kernels go from input to output. The transposed ones go back, and so serve both the
// input's gradient and the transposed convolution. Weights are [G, K, input channels / groups,
// output channels].
#pragma once

#include "device/common.h"

namespace seqops::conv {

enum class Activation { kNone, kRelu, kSilu, kGelu };

struct Side {
  void* data;
  int steps, channels;
  const int32_t* lengths;  // [G, B], or null. Beyond a length, reads and writes are zero.
  bool channels_first;     // [G, B, C, T], which only the narrow and depthwise layers can have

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

// A layer's sizes, with the channels of one group.
struct Layer {
  int taps, stride, dilation, groups, inputs, outputs, channels_first;
#ifndef __CUDACC_RTC__
  auto operator<=>(const Layer&) const = default;
#endif
};

// The same problem, with its layer's sizes known to the compiler.
constexpr Problem specialised(Problem p, Layer layer) {
  p.taps = layer.taps, p.stride = layer.stride, p.dilation = layer.dilation;
  p.groups = layer.groups;
  p.input.channels = layer.groups * layer.inputs, p.output.channels = layer.groups * layer.outputs;
  return p;
}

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

// The forward pass whose gradients are wanted, and where its input side's gradient goes.
struct InputGradient {
  Pass pass;
  void* data;  // or null, if it is not wanted
};

// `parts` counts a row's tiles for im2col, and the splits of the positions for a Toeplitz pass.
struct PassArguments {
  Problem problem;
  Pass pass;
  int parts;
};

struct GradientArguments {
  Problem problem;
  WeightSums sums;
  InputGradient input;
};

// Dense layers

// How a tile gets the positions that it reads. A transposed pass with a stride may share its
// windows among all its phases, which then lie side by side as columns.
enum class Reading { kWindows, kWindowsWithStarts, kSpan, kSharedWindows };

struct Tiling {
  int per_example;  // rows of the GEMM
  int row_tiles, column_tiles, phases, common_factor;
};

struct DenseArguments {
  Problem problem;
  Pass pass;
  Tiling tiling;
};

// Depthwise layers on a sliding window, which window.cuh explains

constexpr int kDepthwiseThreads = 256;

struct Spacing {
  int output_step, tap_step;
  int64_t input_step;
  int lanes, channel_tiles;  // a block's threads along channels, and how many blocks that takes
};

struct DepthwiseArguments {
  Problem problem;
  Pass pass;
  Spacing spacing;
  int runs, run_tiles;
};

struct DepthwiseGradientArguments : GradientArguments {
  Spacing spacing;
  int runs, tap_runs;
};

// Depthwise layers that are channels first

constexpr int kChannelWarps = 8;
// On tensor cores, the positions that one row of an MMA writes.
constexpr int kStripSize = 32;

// Taps that lie close together share one window of positions.
constexpr int taps_per_window(int dilation) { return dilation > 16 ? 1 : 32 / dilation + 1; }

// How a channel's runs of positions are counted, through all its rows.
struct Runs {
  int per_row, splits, per_split;
  int rows_ahead, runs_ahead;  // of the run that is prefetched; one of them is 0
};

struct ChannelsFirstArguments {
  Problem problem;
  Pass pass;
  Runs runs;
};

struct ChannelsFirstGradientArguments : GradientArguments {
  Runs runs;
};

// Layers with few input channels

constexpr int kIm2colThreads = 256;
// A block of the shallow kernel takes these positions, and each of its warps these channels.
constexpr int kShallowPositions = 512, kShallowWarps = 4, kShallowColumns = 64;
// The K of one MMA.
constexpr int kMmaBytes = 32;

}  // namespace seqops::conv

#include "conv/launchers.h"
#include "parts.h"

namespace seqops::conv {
namespace {

constexpr int kRows = 3, kSlices = 2;

struct Sizes {
  int steps, input, output, taps, padding = 0, stride = 1, dilation = 1, groups = 1;
  bool starts = false;
};

// Padded alike at both ends.
struct Case {
  Buffers buffers;
  Problem p;
  Pass forward, transposed;
  WeightSums sums;

  Case(Format format, const Sizes& s) {
    const int steps = (s.steps + 2 * s.padding - (s.taps - 1) * s.dilation - 1) / s.stride + 1;
    const auto side = [&](int steps, int channels) {
      return Side{buffers.elements(format, kRows * steps * channels), steps, channels,
                  buffers.wild_lengths(kRows, steps)};
    };
    p = {format,
         1,
         kRows,
         s.taps,
         s.stride,
         s.dilation,
         s.padding,
         s.groups,
         side(s.steps, s.input),
         side(steps, s.output)};
    if (s.starts) p.starts = buffers.repeated<int32_t>(kRows * steps, {0, 5, -7, INT32_MAX});
    const int lines = s.taps * s.input / s.groups;
    forward = {false, buffers.elements(format, lines * s.output), buffers.zeros<float>(s.output),
               Activation::kSilu, buffers.elements(format, kRows * steps * s.output)};
    transposed = {true, forward.weights, buffers.zeros<float>(s.input)};
    sums = {kSlices, buffers.zeros<float>(kSlices * (lines + 1) * s.output)};
  }
};

}  // namespace

void dense_layers(Format format, Stream& stream) {
  for (const Sizes& sizes : {Sizes{45, 72, 72, 3, 1},
                             {77, 40, 24, 3, 2, 2, 3},
                             {77, 40, 24, 8, 2, 4},
                             {20, 16, 16, 3, 2, 1, 1, 2, true},
                             {193, 16, 16, 7, 6, 1, 2}}) {
    const Case layer(format, sizes);
    run_dense(layer.p, layer.forward, stream);
    run_dense(layer.p, layer.transposed, stream);
    dense_weight_sums(layer.p, layer.sums, stream);
  }
}

void narrow_layers(Format format, Stream& stream) {
  if (element_bytes(format) != 2) return;
  for (const Sizes& sizes : {Sizes{301, 32, 32, 7, 9, 1, 3},
                             {277, 4, 72, 8},
                             {530, 4, 320, 8},
                             {210, 12, 22, 15, 7},
                             {830, 32, 64, 41, 20, 4, 1, 8},
                             {200, 2, 2, 3, 1},
                             {440, 192, 16, 5, 2, 2}}) {
    const Case layer(format, sizes);
    run_narrow(layer.p, layer.forward, stream);
    run_narrow(layer.p, layer.transposed, stream);
    narrow_weight_sums(layer.p, layer.sums, stream);
  }
}

void depthwise_layers(Format format, Stream& stream) {
  if (format == Format::kFloat32) return;  // runs the same kernels as kTensorFloat32
  for (Sizes sizes : {Sizes{37, 12, 12, 4, 3},
                      {37, 7, 7, 3, 1, 1, 2},
                      {37, 12, 12, 3, 2, 1, 1, 1, true},
                      {37, 5, 5, 3, 2, 1, 1, 1, true},
                      {65, 12, 12, 5, 2, 2, 3},
                      {65, 7, 7, 5, 2, 2, 3},
                      {37, 12, 12, 6, 5, 1, 1, 1, true},
                      {37, 5, 5, 6, 5, 1, 1, 1, true},
                      {90, 6, 6, 20, 3, 2},
                      {300, 72, 72, 33, 30, 1, 2},
                      {80, 8, 8, 9, 11}}) {
    sizes.groups = sizes.input;
    Case layer(format, sizes);
    const Problem& p = layer.p;
    void* input_gradient = layer.buffers.elements(format, kRows * sizes.steps * sizes.input);
    Pass plain = layer.forward;
    plain.activation = Activation::kNone, plain.before_activation = nullptr;
    for (const Pass& pass : {layer.forward, plain, layer.transposed})
      run_depthwise(p, pass, stream);
    depthwise_gradients({p, layer.sums, {plain, input_gradient}}, stream);
    depthwise_gradients({p, layer.sums}, stream);
    if (fuses_activation(p.taps, p.stride, sizes.input))
      depthwise_gradients({p, layer.sums, {layer.forward, input_gradient}}, stream);
  }
}

void channels_first_layers(Format format, Stream& stream) {
  if (format == Format::kFloat32) return;
  for (const Sizes& sizes : {Sizes{131, 12, 12, 4, 3, 1, 1, 12},
                             {203, 9, 9, 31, 15, 1, 1, 9},
                             {150, 8, 8, 15, 28, 1, 4, 8},
                             {150, 8, 8, 12, 2, 1, 1, 8},
                             {2200, 3, 3, 3, 20, 1, 37, 3},
                             {301, 12, 22, 15, 7},
                             {300, 64, 64, 3, 16, 1, 16},
                             {7, 16, 24, 3, 1},
                             {830, 32, 64, 41, 20, 4, 1, 8}}) {
    Case layer(format, sizes);
    Problem& p = layer.p;
    p.input.channels_first = p.output.channels_first = true;
    if (sizes.groups == sizes.input) {
      run_depthwise(p, layer.forward, stream);
      const bool fuses = fuses_activation(p.taps, p.stride, sizes.input);
      const Pass pass = fuses ? layer.forward : Pass{.weights = layer.forward.weights};
      void* input_gradient = layer.buffers.elements(format, kRows * sizes.steps * sizes.input);
      depthwise_gradients({p, layer.sums, {pass, input_gradient}}, stream);
    } else if (element_bytes(format) == 2) {
      run_dense(p, layer.forward, stream);
      dense_weight_sums(p, layer.sums, stream);
      p.input.channels_first = p.stride == 1;
      run_dense(p, layer.transposed, stream);
    }
  }
}

void few_channel_layers(Format format, Stream& stream) {
  const int wide = 16 / element_bytes(format);
  for (const bool starts : {false, true}) {
    for (const Sizes& sizes : {Sizes{2700, 1, 72, wide + 2, 0, 5, 1, 1, starts},
                               {90, 2, 24, wide + 1, 4, 2, 3, 1, starts}}) {
      const Case layer(format, sizes);
      run_shallow(layer.p, layer.forward, stream);
      run_im2col(layer.p, layer.forward, stream);
      run_im2col(layer.p, layer.transposed, stream);
    }
  }
}

}  // namespace seqops::conv

// Launches the kernels for layers with few input channels, such as those on raw audio.
#include "conv/launchers.h"

namespace seqops::conv {

bool fits_shallow(int64_t window_bytes, int64_t output_bytes) {
  return window_bytes <= 2 * kMmaBytes && output_bytes % kVectorBytes == 0;
}

void run_shallow(const Problem& p, const Pass& pass, Stream& stream) {
  if (may_be_narrow(p) && fits_narrow(layer_of(p), false)) return run_narrow(p, pass, stream);
  stream.require_aligned(kVectorBytes, {p.output.data, pass.before_activation});
  const int steps = ceil_div(p.taps * p.input.channels * element_bytes(p.format), kMmaBytes);
  const int64_t blocks = int64_t(p.instances) * p.rows *
                         ceil_div(p.output.steps, kShallowPositions) *
                         ceil_div(p.output.channels, kShallowWarps * kShallowColumns);
  stream.launch(
      {"conv/kernels/shallow.cuh", instantiation("conv::shallow_convolution", math_name(p.format),
                                                 steps, activation_name(pass))},
      {blocks, 32 * kShallowWarps}, PassArguments{p, pass});
}

void run_im2col(const Problem& p, const Pass& pass, Stream& stream) {
  if (!pass.transposed) stream.require_aligned(kVectorBytes, {p.output.data});
  const int64_t vectors =
      int64_t(p.output.steps) * p.output.channels * element_bytes(p.format) / kVectorBytes;
  const int tiles = grid_size(ceil_div(pass.transposed ? p.input.steps : vectors, kIm2colThreads));
  stream.launch(
      {"conv/kernels/im2col.cuh",
       instantiation(pass.transposed ? "conv::col2im" : "conv::im2col", element_name(p.format))},
      {int64_t(p.instances) * p.rows * tiles, kIm2colThreads}, PassArguments{p, pass, tiles});
}

}  // namespace seqops::conv

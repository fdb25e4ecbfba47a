// Launches the depthwise kernels: a sliding window, or Toeplitz matrices on tensor cores.
#include <numeric>

#include "conv/kernels/toeplitz_sizes.h"
#include "conv/launchers.h"

namespace seqops::conv {
namespace {

constexpr int kFewTaps = 4, kWideChannels = 4, kMostLanes = 64;
// Beyond this many taps, a window is bound by arithmetic rather than by memory.
constexpr int kMemoryBoundTaps = 8;

// The arguments of window.cuh's template.
struct Window {
  int width, taps, run;

  std::string name(const Problem& p) const {
    return instantiation("conv::Window", element_name(p.format), width, taps, run, bool(p.starts));
  }
};

// Few taps take wide accesses, and many take long runs.
Window window_for(const Problem& p) {
  const int channels = p.input.channels,
            taps = ceil_div(p.taps, p.stride / std::gcd(p.stride, p.dilation));
  if (!p.starts && channels % 2 == 0 && taps > kMemoryBoundTaps) return {2, 16, 16};
  return {channels % kWideChannels ? 1 : kWideChannels, kFewTaps, 8};
}

Spacing spacing_for(const Problem& p, int width) {
  const int common = std::gcd(p.stride, p.dilation), output_step = p.dilation / common;
  int lanes = 1;
  while (lanes < kMostLanes && lanes * width < p.input.channels) lanes *= 2;
  return {output_step, p.stride / common, int64_t(output_step) * p.stride, lanes,
          ceil_div(p.input.channels, lanes * width)};
}

// How many runs of `run` positions, `step` apart, cover `positions`.
int run_count(int64_t positions, int64_t step, int run) {
  return std::min(step, positions) * ceil_div(positions, step * run);
}

void window_pass(const Problem& p, const Pass& pass, Stream& stream) {
  const Window window = window_for(p);
  require_aligned_channels(p, pass, window.width, stream);
  const Spacing spacing = spacing_for(p, window.width);
  const int runs = pass.transposed ? run_count(p.input.steps, spacing.input_step, window.run)
                                   : run_count(p.output.steps, spacing.output_step, window.run);
  const int run_tiles =
      grid_size(ceil_div(int64_t(p.rows) * runs * spacing.lanes, kDepthwiseThreads));
  stream.launch(
      {"conv/kernels/depthwise.cuh", instantiation("conv::depthwise_convolution", window.name(p),
                                                   pass.transposed, activation_name(pass))},
      {int64_t(p.instances) * run_tiles * spacing.channel_tiles, kDepthwiseThreads},
      DepthwiseArguments{p, pass, spacing, runs, run_tiles});
}

bool fuses_input_gradient(int taps, int stride) { return stride == 1 && taps <= kFewTaps; }

void window_gradients(const GradientArguments& arguments, Stream& stream) {
  const auto& [p, sums, input] = arguments;
  Window window = window_for(p);
  const bool fused = input.data && fuses_input_gradient(p.taps, p.stride);
  // Shorter runs leave float32 the registers for the wider window that an activation needs.
  if (input.pass.activation != Activation::kNone) window.run = 16 / element_bytes(p.format);
  if (input.data && !fused) {
    Problem back = p;
    back.input.data = input.data;
    run_depthwise(back, {.transposed = true, .weights = input.pass.weights}, stream);
  }
  require_aligned_channels(p, fused ? input.pass : Pass{}, window.width, stream);
  stream.require_aligned(window.width * element_bytes(p.format), {input.data});

  const Spacing spacing = spacing_for(p, window.width);
  const int phases = std::min(spacing.tap_step, p.taps), taps = ceil_div(p.taps, spacing.tap_step);
  // The later taps of a run reach past the last output position.
  int64_t positions =
      p.output.steps + int64_t(std::min(taps, window.taps) - 1) * spacing.output_step;
  if (fused) positions = std::max<int64_t>(positions, p.input.steps + p.padding);
  const int runs = run_count(positions, spacing.output_step, window.run),
            tap_runs = ceil_div(taps, window.taps);
  const int64_t blocks =
      int64_t(p.instances) * sums.splits * spacing.channel_tiles * tap_runs * phases;
  stream.launch({"conv/kernels/depthwise_weights.cuh",
                 instantiation("conv::depthwise_weight_gradient", window.name(p), fused,
                               activation_name(input.pass))},
                {blocks, kDepthwiseThreads},
                DepthwiseGradientArguments{arguments, spacing, runs, tap_runs});
}

bool suits_toeplitz(const Problem& p, int shared_bytes, const Device& device) {
  return element_bytes(p.format) == 2 && p.stride == 1 && !p.starts && p.taps > kMemoryBoundTaps &&
         p.taps <= toeplitz::kMostTaps && p.input.channels % 8 == 0 && p.dilation <= 1 << 16 &&
         shared_bytes <= device.shared_bytes;
}

bool fills_toeplitz_tiles(const Problem& p) {
  return p.output.steps / p.dilation >= toeplitz::kTile / 2;
}

void toeplitz_pass(const Problem& p, const Pass& pass, Stream& stream) {
  using namespace toeplitz;
  require_aligned_channels(p, pass, 2 * kPairs, stream);
  const int64_t columns = int64_t(p.instances) * ceil_div(p.input.channels, kChannels);
  const int64_t tiles =
      int64_t(p.rows) * tile_count((pass.transposed ? p.input : p.output).steps, p.dilation);
  const int splits =
      std::max<int64_t>(std::min(2 * stream.device().multiprocessors / columns, tiles), 1);
  stream.launch(
      {"conv/kernels/toeplitz.cuh",
       instantiation("conv::toeplitz::toeplitz_convolution", math_name(p.format), p.input.channels,
                     p.dilation, pass.transposed, activation_name(pass))},
      {columns * splits, kThreads, kPassBytes}, PassArguments{p, pass, splits});
}

void toeplitz_gradients(const GradientArguments& arguments, Stream& stream) {
  using namespace toeplitz;
  const auto& [p, sums, input] = arguments;
  stream.require_aligned(kVectorBytes,
                         {p.input.data, p.output.data, input.pass.weights, input.data});
  const int64_t blocks = int64_t(p.instances) * sums.splits * ceil_div(p.input.channels, kChannels);
  stream.launch({"conv/kernels/toeplitz_gradients.cuh",
                 instantiation("conv::toeplitz::toeplitz_gradients", math_name(p.format),
                               p.input.channels, p.dilation)},
                {blocks, 2 * kThreads, kGradientBytes}, arguments);
}

}  // namespace

void run_depthwise(const Problem& p, const Pass& pass, Stream& stream) {
  if (p.output.channels_first) return run_channels_first_depthwise(p, pass, stream);
  const auto by_window = [&] { window_pass(p, pass, stream); };
  if (!suits_toeplitz(p, toeplitz::kPassBytes, stream.device())) return by_window();
  stream.by_length(fills_toeplitz_tiles(p), [&] { toeplitz_pass(p, pass, stream); }, by_window);
}

void depthwise_gradients(const GradientArguments& arguments, Stream& stream) {
  const auto& [p, sums, input] = arguments;
  if (input.pass.activation != Activation::kNone &&
      !(input.data && fuses_activation(p.taps, p.stride, p.input.channels)))
    throw std::runtime_error("this activation's gradient cannot be fused");
  if (p.output.channels_first) return channels_first_depthwise_gradients(arguments, stream);
  const auto by_window = [&] { window_gradients(arguments, stream); };
  if (!suits_toeplitz(p, toeplitz::kGradientBytes, stream.device()) ||
      toeplitz::reach_behind(p, true) < 0)
    return by_window();
  stream.by_length(
      fills_toeplitz_tiles(p), [&] { toeplitz_gradients(arguments, stream); }, by_window);
}

// The kernels count 32 steps of this length in 32 bits.
bool fits_depthwise(int stride, int dilation) {
  return std::lcm<int64_t, int64_t>(stride, dilation) <= 1 << 24;
}

bool fuses_activation(int taps, int stride, int channels) {
  return fuses_input_gradient(taps, stride) && channels % kWideChannels == 0;
}

int64_t depthwise_weight_blocks(int taps, int channels, int element_bytes) {
  if (taps <= kMemoryBoundTaps)
    return ceil_div(channels, kMostLanes * kWideChannels) * ceil_div(taps, kFewTaps);
  // A block of the Toeplitz kernel fills an SM, and so counts twice.
  return int64_t(ceil_div(channels, toeplitz::kChannels)) * (element_bytes == 2 ? 2 : 1);
}

}  // namespace seqops::conv

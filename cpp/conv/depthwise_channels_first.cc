// Launches the depthwise kernels for data that is channels first.
#include "conv/launchers.h"

namespace seqops::conv {
namespace {

// The gradient's kernel has two registers for each tap.
constexpr int kMostTaps = 33;
// Each has its own code, and more would take seconds to compile.
constexpr int kMostWindows = 8;
// On tensor cores, the weights' gradient has 24 registers for each.
constexpr int kMostChunks = 3;
// Beyond this many taps, the kernels are bound by arithmetic rather than by memory.
constexpr int kMemoryBoundTaps = 8;

// Runs start at a vector's boundary. Unless a side's rows all do too, they start before the row.
int runs_per_row(const Problem& p, const Side& side, int positions, int run) {
  const int width = vector_width(p.format), skew = side.steps % width ? width - 1 : 0;
  return ceil_div(positions + skew, run);
}

// A warp prefetches some turns ahead: in a long row, or else at the same place of a later one.
Runs runs_for(const Problem& p, int per_row, int per_turn, int splits, int turns_ahead = 2) {
  const int64_t per_split = round_up(ceil_div(int64_t(p.rows) * per_row, splits), per_turn);
  grid_size(per_split * splits);
  const int ahead = turns_ahead * per_turn;
  const bool is_long = per_row > 4 * ahead;
  return {per_row, splits, int(per_split), is_long ? 0 : ceil_div(ahead, per_row),
          is_long ? ahead : 0};
}

// A warp takes as many turns as repay loading its taps, if the card stays full.
Runs runs_for_a_pass(const Problem& p, int run, int per_turn, int resident_warps,
                     const Device& device) {
  const int per_row = runs_per_row(p, p.output, p.output.steps, run);
  const int64_t turns = ceil_div(int64_t(p.rows) * per_row, per_turn);
  const int64_t to_fill = resident_warps * device.multiprocessors /
                          std::max(int64_t(p.instances) * p.input.channels, 1L);
  return runs_for(p, per_row, per_turn, std::max(std::min(to_fill, turns), ceil_div(turns, 16)));
}

Grid grid_for(const Problem& p, int splits) {
  const int warps = grid_size(int64_t(p.instances) * splits * p.input.channels);
  return {ceil_div<int64_t>(warps, kChannelWarps), 32 * kChannelWarps};
}

void require_fit(const Problem& p, const Pass& pass) {
  if (pass.transposed || p.starts ||
      !fits_channels_first_depthwise(p.taps, p.stride, p.dilation, p.padding))
    throw std::runtime_error("this depthwise layer has no kernel for channels first");
}

int reach(const Problem& p) { return (p.taps - 1) * p.dilation; }

// The input's gradient as a forward pass, whose taps are flipped.
Problem backwards(Problem p, void* input_gradient) {
  p.input.data = input_gradient, p.padding = reach(p) - p.padding;
  std::swap(p.input, p.output);
  return p;
}

// How many chunks a strip reads.
int chunks(const Problem& p) { return 1 + ceil_div((-p.padding & 7) + reach(p), kStripSize); }

bool suits_toeplitz(const Problem& p) {
  return element_bytes(p.format) == 2 && p.taps > kMemoryBoundTaps && p.taps <= 32 &&
         (p.input.steps - p.output.steps) % 8 == 0 && chunks(p) <= kMostChunks;
}

void toeplitz_pass(const Problem& p, const Pass& pass, Stream& stream) {
  const Runs runs = runs_for_a_pass(p, 2 * kStripSize, 8, 24, stream.device());
  stream.launch({"conv/kernels/toeplitz_channels_first.cuh",
                 instantiation("conv::channels_first_toeplitz", math_name(p.format), chunks(p),
                               p.dilation, activation_name(pass))},
                grid_for(p, runs.splits), ChannelsFirstArguments{p, pass, runs});
}

void toeplitz_weight_sums(const GradientArguments& arguments, Stream& stream) {
  const Problem& p = arguments.problem;
  const int per_row = runs_per_row(p, p.output, p.output.steps, 2 * kStripSize);
  const Runs runs = runs_for(p, per_row, 8, arguments.sums.splits);
  stream.launch(
      {"conv/kernels/toeplitz_channels_first.cuh",
       instantiation("conv::channels_first_toeplitz_weights", math_name(p.format), chunks(p))},
      grid_for(p, runs.splits), ChannelsFirstGradientArguments{arguments, runs});
}

}  // namespace

// With more padding than the taps reach, some outputs would meet no input, and so miss the bias's
// gradient.
bool fits_channels_first_depthwise(int taps, int stride, int dilation, int padding) {
  return taps <= kMostTaps && ceil_div(taps, taps_per_window(dilation)) <= kMostWindows &&
         stride == 1 && dilation <= 1 << 16 && padding >= 0 && padding <= (taps - 1) * dilation;
}

void run_channels_first_depthwise(const Problem& p, const Pass& pass, Stream& stream) {
  require_fit(p, pass);
  stream.require_aligned(kVectorBytes, {p.input.data, p.output.data, pass.before_activation});
  if (suits_toeplitz(p)) return toeplitz_pass(p, pass, stream);
  const int run = vector_width(p.format) * (p.taps > kMemoryBoundTaps ? 2 : 1);
  const Runs runs = runs_for_a_pass(p, run, 32, 64, stream.device());
  stream.launch({"conv/kernels/depthwise_channels_first.cuh",
                 instantiation("conv::channels_first_convolution", element_name(p.format), p.taps,
                               p.dilation, run, activation_name(pass))},
                grid_for(p, runs.splits), ChannelsFirstArguments{p, pass, runs});
}

void channels_first_depthwise_gradients(const GradientArguments& arguments, Stream& stream) {
  const auto& [p, sums, input] = arguments;
  require_fit(p, input.pass);
  if (!input.pass.weights || !input.data)
    throw std::runtime_error("channels first, the gradients come only all together");
  stream.require_aligned(kVectorBytes, {p.input.data, p.output.data, input.data});
  if (const Problem back = backwards(p, input.data); suits_toeplitz(p) && suits_toeplitz(back)) {
    toeplitz_pass(back, {.transposed = true, .weights = input.pass.weights}, stream);
    return toeplitz_weight_sums(arguments, stream);
  }
  // The runs go on until their last tap has met every output, for the bias's gradient.
  const int outputs_end = p.output.steps + reach(p) - p.padding;
  const int runs =
      runs_per_row(p, p.input, std::max(p.input.steps, outputs_end), vector_width(p.format));
  stream.launch({"conv/kernels/depthwise_channels_first.cuh",
                 instantiation("conv::channels_first_gradients", element_name(p.format), p.taps,
                               p.dilation, activation_name(input.pass))},
                grid_for(p, sums.splits),
                ChannelsFirstGradientArguments{arguments, runs_for(p, runs, 32, sums.splits, 1)});
}

// With few taps, about three blocks run on an SM at once.
int64_t channels_first_weight_blocks(int taps, int channels) {
  return ceil_div(2 * int64_t(channels), kChannelWarps * (taps > kMemoryBoundTaps ? 2 : 3));
}

}  // namespace seqops::conv

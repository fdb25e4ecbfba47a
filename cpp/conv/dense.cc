// Launches the dense kernels.
#include <numeric>

#include "conv/launchers.h"
#include "device/tile_sizes.h"

namespace seqops::conv {
namespace {

constexpr int kNarrow = 64, kWide = 128;

int tile_columns(int columns, bool narrow) {
  return columns > kNarrow && !narrow ? kWide : kNarrow;
}

void launch_dense(const Problem& p, const Pass& pass, int columns, Reading reading,
                  Stream& stream) {
  const Side& write = pass.transposed ? p.input : p.output;
  Tiling tiling{};
  tiling.phases = pass.transposed ? std::min(p.stride, write.steps) : 1;
  tiling.common_factor = std::gcd(p.stride, p.dilation);
  tiling.per_example = ceil_div(write.steps, pass.transposed ? p.stride : 1);
  int shared_bytes = tile_shared_bytes(columns), all_columns = write.channels / p.groups;
  if (reading == Reading::kSharedWindows) {
    tiling.phases = 1, all_columns *= p.stride;
    tiling.per_example = ceil_div(write.steps + p.padding % p.stride, p.stride);
  }
  if (reading == Reading::kSpan) {
    tiling.per_example = round_up(tiling.per_example, kTileM);
    shared_bytes = tile_shared_bytes(columns, kTileM + (p.taps - 1) * p.dilation);
  }
  tiling.row_tiles = grid_size(ceil_div(int64_t(p.rows) * tiling.per_example, kTileM));
  tiling.column_tiles = ceil_div(all_columns, columns);
  const int64_t blocks =
      int64_t(p.instances) * p.groups * tiling.row_tiles * tiling.phases * tiling.column_tiles;
  stream.launch(
      {"conv/kernels/dense.cuh",
       instantiation("conv::dense_convolution", math_name(p.format), pass.transposed, columns,
                     enumerator("conv::Reading", reading), activation_name(pass))},
      {blocks, kTileThreads, shared_bytes}, DenseArguments{p, pass, tiling});
}

// A span must be shorter than the windows together, and fit the space of their three stages.
bool suits_a_span(const Problem& p, const Side& read) {
  const int group_bytes = read.channels / p.groups * element_bytes(p.format);
  const int64_t reach = int64_t(p.taps - 1) * p.dilation;
  return p.stride == 1 && !p.starts && group_bytes <= kLineBytes && group_bytes % kMmaBytes == 0 &&
         p.taps > 1 && p.dilation <= 64 && reach <= (kTileStages - 1) * kTileM;
}

// Phases meet the same positions if they have as many taps. Alone, they may not fill a wide tile.
bool suits_shared_windows(const Problem& p) {
  return p.stride > 1 && p.dilation == 1 && p.taps % p.stride == 0 && p.padding >= 0 && !p.starts &&
         p.input.channels / p.groups % kWide != 0;
}

void run_tiles(const Problem& p, const Pass& pass, Stream& stream) {
  require_aligned_channels(p, pass, vector_width(p.format), stream);
  const Side &read = pass.transposed ? p.output : p.input,
             &write = pass.transposed ? p.input : p.output;
  if (pass.transposed && suits_shared_windows(p)) {
    const int columns = tile_columns(p.stride * write.channels / p.groups, false);
    return launch_dense(p, pass, columns, Reading::kSharedWindows, stream);
  }
  const bool starts = pass.transposed && p.starts;
  const int columns = tile_columns(write.channels / p.groups, starts);
  const auto by_windows = [&] {
    launch_dense(p, pass, columns, starts ? Reading::kWindowsWithStarts : Reading::kWindows,
                 stream);
  };
  if (columns == kWide || !suits_a_span(p, read)) return by_windows();
  // A span's tiles end with each example, which wastes too much on short ones.
  stream.by_length(
      write.steps >= 192, [&] { launch_dense(p, pass, columns, Reading::kSpan, stream); },
      by_windows);
}

void sum_by_tiles(const Problem& p, const WeightSums& sums, Stream& stream) {
  stream.require_aligned(kVectorBytes, {p.input.data, p.output.data, sums.data});
  const bool starts = p.starts;
  const int columns = p.output.channels / p.groups, n = tile_columns(columns, starts);
  const int64_t tiles =
      dense_weight_blocks(p.taps * (p.input.channels / p.groups), columns, starts);
  stream.launch({"conv/kernels/dense_weights.cuh",
                 instantiation("conv::dense_weight_gradient", math_name(p.format), n, starts)},
                {tiles * p.groups * sums.splits * p.instances, kTileThreads, tile_shared_bytes(n)},
                GradientArguments{p, sums});
}

// A narrow kernel's tiles end with each example, so short ones go to the other if it can take them.
template <class Narrow, class Tiles>
void choose(const Problem& p, bool fits, Stream& stream, Narrow narrow, Tiles tiles) {
  fits = fits && may_be_narrow(p);
  if (p.output.channels_first) {
    if (!fits) throw std::runtime_error("this dense layer has no kernel for channels first");
    return narrow();
  }
  if (!fits) return tiles();
  const Layer layer = layer_of(p);
  if (2 * layer.inputs % kVectorBytes || 2 * layer.outputs % kVectorBytes) return narrow();
  stream.by_length(p.output.steps >= 192, narrow, tiles);
}

}  // namespace

void run_dense(const Problem& p, const Pass& pass, Stream& stream) {
  choose(
      p, fits_narrow(layer_of(p), pass.transposed), stream, [&] { run_narrow(p, pass, stream); },
      [&] { run_tiles(p, pass, stream); });
}

int64_t dense_weight_blocks(int weight_rows, int columns, bool starts) {
  return int64_t(weight_rows / kTileM + 1) * ceil_div(columns, tile_columns(columns, starts));
}

void dense_weight_sums(const Problem& p, const WeightSums& sums, Stream& stream) {
  choose(
      p, narrow_weight_blocks(layer_of(p)), stream, [&] { narrow_weight_sums(p, sums, stream); },
      [&] { sum_by_tiles(p, sums, stream); });
}

}  // namespace seqops::conv

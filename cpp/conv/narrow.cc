// Plans and launches the narrow kernels.
#include <tuple>

#include "conv/kernels/narrow_plan.h"
#include "conv/launchers.h"
#include "host/memo.h"

namespace seqops::conv {
namespace {

// Costs are an SM's cycles for one row of one group. These rates are an H100's, and only rank
// plans.
constexpr float kMmaCycles = 1.65f, kSharedBytesPerCycle = 128, kGlobalBytesPerCycle = 13;
constexpr float kStageCycles = 300;
constexpr int kMostTiles = 16, kMostGradientTiles = 18;  // of accumulators in a warp
constexpr int kMostInterleavedTaps = 64;                 // they are all unrolled

// With more channels on both sides, the dense kernels' tiles are full enough. But they would need
// transposed copies of data that is channels first.
bool is_narrow(const Layer& layer) {
  return (std::min(layer.inputs, layer.outputs) <= 48 || layer.channels_first) &&
         layer.inputs % 2 == 0 && layer.outputs % 2 == 0 &&
         int64_t(layer.taps) * layer.inputs * layer.outputs <= 1 << 16 &&
         int64_t(layer.taps) * layer.dilation <= 4096 && layer.stride <= 32;
}

// Memory moves whole sectors of 32 bytes, and does better with four at a time.
float traffic_cycles(float lines, int groups, int channels, bool is_whole_line) {
  const int bytes = 2 * groups * channels;
  const int moved = is_whole_line || bytes % 128 == 0 ? bytes : round_up(bytes, 32) + 32;
  return lines * moved / groups / kGlobalBytesPerCycle;
}

// `loaded` is the share of the row tiles that a step loads.
float step_cycles(int row_tiles, int column_tiles, float loaded = 1) {
  return std::max(row_tiles * column_tiles * kMmaCycles,
                  (512 * row_tiles * loaded + 256 * column_tiles) / kSharedBytesPerCycle);
}

bool can_interleave(const Layer& layer, const NarrowPlan& plan) {
  return layer.dilation == 1 && !layer.channels_first && plan.row_tiles > 1 &&
         plan.taps <= kMostInterleavedTaps && !plan.head_granules() &&
         plan.span.granules() % 2 == 0;
}

template <class Plan>
struct Cheapest {
  std::optional<Plan> plan;
  float cycles = 0;

  void consider(const Plan& other, float other_cycles) {
    if (other.shared_bytes() <= kNarrowSharedBytes && (!plan || other_cycles < cycles))
      plan = other, cycles = other_cycles;
  }
};

std::optional<NarrowPlan> search_passes(const Layer& layer, bool transposed) {
  if (!is_narrow(layer) || (transposed && layer.stride > 1 && layer.dilation > 1)) return {};
  const int read = transposed ? layer.outputs : layer.inputs;
  const int width = transposed ? layer.inputs : layer.outputs,
            stride = transposed ? 1 : layer.stride;
  NarrowPlan plan{.phases = transposed ? layer.stride : 1};
  plan.taps = ceil_div(layer.taps, plan.phases);
  plan.head_phases = layer.taps - (plan.taps - 1) * plan.phases;
  Cheapest<NarrowPlan> best;
  const auto consider = [&](int groups, bool is_interleaved) {
    plan.is_interleaved = is_interleaved;
    plan.slabs = kNarrowWarps / groups;
    plan.column_chunks = ceil_div(plan.phases * width, 8 * plan.column_tiles);
    const int lines = (plan.rows() - 1) * stride + (plan.taps - 1) * layer.dilation + 1;
    plan.span = {groups, read / plan.channel_chunks, lines,
                 is_interleaved ? plan.row_tiles : stride, layer.channels_first};
    if (is_interleaved && (stride > 1 || !can_interleave(layer, plan))) return;
    // Between channel chunks the accumulators must stay as they are.
    if (plan.channel_chunks > 1 && (plan.column_chunks > 1 || plan.head_granules())) return;
    // Where a line is written in several column chunks, small tiles were measured to be faster.
    if (plan.column_chunks > 1 && (plan.row_tiles > 2 || plan.row_tiles * plan.column_tiles > 8))
      return;
    if (plan.span.lines_at_once() == 0) return;
    const bool is_whole = groups == layer.groups || layer.channels_first;
    const float loaded =
        is_interleaved ? (plan.taps + plan.row_tiles - 1.f) / (plan.taps * plan.row_tiles) : 1;
    const float gemm = plan.column_chunks * plan.steps() * kNarrowWarps *
                       step_cycles(plan.row_tiles, plan.column_tiles, loaded);
    const float stage =
        (gemm + kStageCycles) / groups +
        traffic_cycles(lines, groups, plan.span.channels, is_whole && plan.channel_chunks == 1);
    best.consider(plan, plan.channel_chunks * stage / plan.rows() +
                            traffic_cycles(plan.phases, groups, width, is_whole));
  };
  for (plan.channel_chunks = 1; plan.channel_chunks <= ceil_div(read, 32); ++plan.channel_chunks) {
    if (plan.channel_chunks > 1 && read % (kGranule * plan.channel_chunks)) continue;
    for (const int column_tiles : {8, 6, 4, 2, 1}) {
      plan.column_tiles = column_tiles;
      for (plan.row_tiles = 1; plan.row_tiles <= std::min(4, kMostTiles / column_tiles);
           plan.row_tiles *= 2) {
        for (int groups = 1; groups <= kNarrowWarps; ++groups) {
          if (layer.groups % groups == 0) consider(groups, false), consider(groups, true);
        }
      }
    }
  }
  return best.plan;
}

std::optional<NarrowGradientPlan> search_gradients(const Layer& layer) {
  if (!is_narrow(layer)) return {};
  const int all_row_tiles = ceil_div(layer.taps * ceil_div(layer.inputs, kGranule) + 1, 2);
  NarrowGradientPlan plan;
  Cheapest<NarrowGradientPlan> best;
  const auto consider = [&](int groups, int positions) {
    const int lines = (positions - 1) * layer.stride + (layer.taps - 1) * layer.dilation + 1;
    plan.input = {groups, layer.inputs, lines, layer.stride, layer.channels_first};
    plan.output = {groups, layer.outputs / plan.column_blocks, positions, 1, layer.channels_first};
    plan.column_chunks = ceil_div(plan.output.channels, 8 * plan.column_tiles);
    plan.splits = kNarrowWarps / plan.warps_per_split();
    if (!plan.splits || !plan.input.lines_at_once() || !plan.output.lines_at_once()) return;
    const bool is_whole = groups == layer.groups || layer.channels_first;
    const float gemm = ceil_div(positions / 16, plan.splits) * kNarrowWarps *
                       step_cycles(plan.row_tiles, plan.column_tiles);
    const float stage = (gemm + kStageCycles) / groups +
                        traffic_cycles(lines, groups, layer.inputs, is_whole) +
                        traffic_cycles(positions, groups, plan.output.channels,
                                       is_whole && plan.column_blocks == 1);
    best.consider(plan, plan.column_blocks * stage / positions);
  };
  for (plan.column_blocks = 1; plan.column_blocks <= ceil_div(layer.outputs, 32);
       ++plan.column_blocks) {
    if (plan.column_blocks > 1 && layer.outputs % (kGranule * plan.column_blocks)) continue;
    for (plan.column_tiles = 2; plan.column_tiles <= 8; plan.column_tiles += 2) {
      for (plan.row_tiles = 1; plan.row_tiles * plan.column_tiles <= kMostGradientTiles;
           ++plan.row_tiles) {
        plan.row_chunks = ceil_div(all_row_tiles, plan.row_tiles);
        for (int groups = 1; groups <= (plan.column_blocks > 1 ? 1 : kNarrowWarps); ++groups) {
          for (int positions = 32; positions <= 512 && layer.groups % groups == 0; positions *= 2)
            consider(groups, positions);
        }
      }
    }
  }
  return best.plan;
}

const std::optional<NarrowPlan>& pass_plan(const Layer& layer, bool transposed) {
  static auto& known = *new Memo<std::tuple<Layer, bool>, std::optional<NarrowPlan>>;
  return known.get(std::tie(layer, transposed), [&] { return search_passes(layer, transposed); });
}

const std::optional<NarrowGradientPlan>& gradient_plan(const Layer& layer) {
  static auto& known = *new Memo<Layer, std::optional<NarrowGradientPlan>>;
  return known.get(layer, [&] { return search_gradients(layer); });
}

std::string copier_for(const Side& side, const Span& span, const Stream& stream) {
  stream.require_aligned(side.channels_first ? kVectorBytes : span.copy_bytes(), {side.data});
  return side.channels_first ? "conv::TransposingCopier"
                             : instantiation("conv::SpanCopier", span.copy_bytes());
}

// The struct `Config`, which tells a kernel its layer and its plan.
template <class Plan>
std::string config_for(const Problem& p, const std::string& plan_type, const Plan& plan) {
  return "struct Config {\n  using Math = " + std::string(math_name(p.format)) +
         ";\n  static constexpr conv::Layer kLayer{" + members(layer_of(p)) +
         "};\n  static constexpr " + plan_type + " kPlan{" + members(plan) + "};\n};\n";
}

}  // namespace

bool fits_narrow(const Layer& layer, bool transposed) {
  return pass_plan(layer, transposed).has_value();
}

int narrow_weight_blocks(const Layer& layer) {
  const auto& plan = gradient_plan(layer);
  return plan ? layer.groups / plan->input.groups * plan->column_blocks : 0;
}

void run_narrow(const Problem& p, const Pass& pass, Stream& stream) {
  const NarrowPlan& plan = pass_plan(layer_of(p), pass.transposed).value();
  const Side &read = pass.transposed ? p.output : p.input,
             &write = pass.transposed ? p.input : p.output;
  if (write.channels_first && plan.phases > 1)
    throw std::runtime_error("a transposed pass with a stride cannot write channels first");
  const int run = write.channels_first ? 2
                                       : std::min(access_bytes(2 * write.channels / p.groups) / 2,
                                                  2 * (plan.column_tiles & -plan.column_tiles));
  stream.require_aligned(2 * run, {write.data, pass.before_activation});
  const int rows = ceil_div(write.steps + p.padding % plan.phases, plan.phases);
  const int tiles_per_row = ceil_div(rows, plan.rows());
  const int64_t layers = int64_t(p.instances) * p.groups / plan.span.groups;
  const int parts =
      std::min<int64_t>(std::max<int64_t>(2 * stream.device().multiprocessors / layers, 1),
                        grid_size(int64_t(p.rows) * tiles_per_row));
  stream.launch({"conv/kernels/narrow.cuh",
                 instantiation("conv::narrow_convolution", "Config", pass.transposed,
                               copier_for(read, plan.span, stream), run, write.channels_first,
                               activation_name(pass)),
                 config_for(p, "conv::NarrowPlan", plan)},
                {layers * parts, kNarrowThreads, plan.shared_bytes()},
                NarrowArguments{p, pass, tiles_per_row, parts});
}

void narrow_weight_sums(const Problem& p, const WeightSums& sums, Stream& stream) {
  const NarrowGradientPlan& plan = gradient_plan(layer_of(p)).value();
  stream.require_aligned(2 * sizeof(float), {sums.data});
  grid_size(int64_t(p.rows) * ceil_div(p.output.steps, plan.output.lines));
  stream.launch({"conv/kernels/narrow_weights.cuh",
                 instantiation("conv::narrow_weight_gradient", "Config",
                               copier_for(p.input, plan.input, stream),
                               copier_for(p.output, plan.output, stream)),
                 config_for(p, "conv::NarrowGradientPlan", plan)},
                {int64_t(p.instances) * sums.splits * narrow_weight_blocks(layer_of(p)),
                 kNarrowThreads, plan.shared_bytes()},
                NarrowGradientArguments{p, sums});
}

}  // namespace seqops::conv

#include "scan/launchers.h"

#include <bit>
#include <tuple>

#include "host/memo.h"
#include "rnn/launchers.h"

namespace seqops::scan {
namespace {

void require_aligned_units(const Problem& p, int units_per_thread, const Stream& stream) {
  for (size_t i = 0; i < p.element_bytes.size(); ++i) {
    if (p.element_bytes[i])
      stream.require_aligned(units_per_thread * p.element_bytes[i], {p.arrays.sequences[i]});
  }
}

void run_elementwise(const Problem& p, const rnn::Overrides& overrides, Stream& stream) {
  const int units = p.layers.units;
  const int64_t places = p.arrays.all_rows * p.layers.directions * units;
  // Wider accesses pay only once every scheduler has a few warps.
  const int64_t busy = 512 * stream.device().multiprocessors;
  int count = overrides.units_per_thread ? overrides.units_per_thread
              : places >= 4 * busy       ? 4
              : places >= busy           ? 2
                                         : 1;
  while (!p.needs.allows(count, units)) count /= 2;
  const bool has_few_threads = places < busy && p.arrays.chunks == 1;
  // Two sets of loads must fit the registers, and long unrolled code is slow to compile.
  const int most = std::min(64 / (std::max(p.needs.loads, 1) * count), has_few_threads ? 32 : 8);
  const int depth = std::bit_floor(unsigned(std::max(most, 1)));
  require_aligned_units(p, count, stream);
  const int64_t stride = (p.arrays.reverse ? -places : places) / units;
  const std::string config = "struct Config {\n  using Cell = scan::Cell;\n" +
                             constants({{"int kUnits", units},
                                        {"int kDirections", p.layers.directions},
                                        {"int kLoadedArrays", p.loaded_arrays}}) +
                             "  static constexpr int64_t kStride = " + std::to_string(stride) +
                             ";\n};\n";
  stream.launch(
      {"scan/kernels/elementwise.cuh",
       instantiation("scan::elementwise_scan", "Config", count, depth, has_few_threads),
       std::string(p.source) + config},
      {ceil_div(places / count, kElementwiseThreads) * p.arrays.chunks, kElementwiseThreads},
      p.arrays);
}

// Instances that share a workspace take turns. The last turn may have fewer, on the same plan.
struct Schedule {
  int at_once;
  Plan plan;
};

const Schedule& schedule_for(const Problem& p, const Device& device,
                             const rnn::Overrides& overrides) {
  using Key = std::tuple<rnn::Shape, CellNeeds, int64_t, Device, rnn::Overrides>;
  static auto& known = *new Memo<Key, Schedule>;
  const rnn::Shape& all = p.layers;
  const int64_t bytes = p.layers.workspace_bytes;
  return known.get(std::tie(all, p.needs, bytes, device, overrides), [&] {
    rnn::Shape some = all;
    if (const auto free = choose_plan(all, p.needs, device, INT64_MAX, overrides)) {
      const int64_t each = ceil_div(free->workspace_bytes, all.instances);
      some.instances = std::clamp<int64_t>(bytes / each, 1, all.instances);
    }
    for (; some.instances > 0; some.instances /= 2) {
      if (const auto plan = choose_plan(some, p.needs, device, bytes, overrides))
        return Schedule{some.instances, *plan};
    }
    throw std::runtime_error(
        "a fused step's matrices do not fit on this card: trace the program here, or with "
        "implementation=\"xla\"");
  });
}

void launch_persistent(const Problem& p, const Plan& plan, const std::string& source,
                       Stream& stream) {
  const bool compact = plan.scope == rnn::Scope::kCompact;
  const Kernel kernel{"scan/kernels/persistent.cuh",
                      compact ? "scan::compact_scan<Config>" : "scan::persistent_scan<Config>",
                      source};
  require_aligned_units(p, plan.units_per_thread, stream);
  char* mailboxes = p.layers.workspace + plan.totals_mailboxes_start;
  if (p.needs.products) rnn::pack_weights_for(p.layers, plan, stream);
  rnn::in_waves(p.layers, plan, stream,
                [&](const Grid& grid, const rnn::PersistentArguments& wave) {
                  stream.launch(kernel, grid, PersistentArguments{wave, p.arrays, mailboxes});
                });
}

// The plan may be for only some of the rows.
void launch_wide(const Problem& p, const Plan& plan, const std::string& source, Stream& stream) {
  const Kernel kernel{"scan/kernels/wide.cuh", "scan::wide_scan<Config>", source};
  require_aligned_units(p, rnn::kUnitsPerThread, stream);
  for (int64_t first = 0; first < p.layers.rows; first += plan.wide.all_rows()) {
    rnn::in_wide_waves(p.layers, plan, stream,
                       [&](const Grid& grid, const rnn::WideArguments& wave) {
                         stream.launch(kernel, grid, WideArguments{wave, p.arrays, int(first)});
                       });
  }
}

void run_with_exchanges(const Problem& p, const rnn::Overrides& overrides, Stream& stream) {
  const auto& [at_once, plan] = schedule_for(p, stream.device(), overrides);
  const std::string more = constants({{"int kLoadedArrays", p.loaded_arrays},
                                      {"int kTotalsStart", plan.totals_start},
                                      {"bool kAnnounces", p.layers.progress.counters != nullptr}});
  const std::string source =
      std::string(p.source) + rnn::config_for("scan::Cell", p.layers, plan, more);
  Problem some = p;
  for (int first = 0; first < p.layers.instances; first += at_once) {
    some.layers =
        rnn::some_instances(p.layers, first, std::min(at_once, p.layers.instances - first));
    some.arrays.first_row = int64_t(first) * p.layers.rows;
    (plan.scope == rnn::Scope::kWide ? launch_wide : launch_persistent)(some, plan, source, stream);
  }
}

}  // namespace

void run_cell(const Problem& p, const rnn::Overrides& overrides, Stream& stream) {
  if (p.arrays.all_rows == 0) return;
  if (p.arrays.steps < p.arrays.chunks ||
      int64_t(p.arrays.steps) * (p.needs.products + p.needs.totals + 1) > 1 << 30)
    throw std::runtime_error("a fused scan needs at least one step, and at most 2^30 exchanges");
  (p.needs.products || p.needs.totals ? run_with_exchanges : run_elementwise)(p, overrides, stream);
}

void run_with_matrix_gradient(const Problem& p, const MatrixGradient& gradient,
                              const rnn::Overrides& overrides, Stream& stream) {
  const rnn::Problem& layers = p.layers;
  const auto& [at_once, plan] = schedule_for(p, stream.device(), overrides);
  const auto launch = [&](const rnn::Progress& progress) {
    Problem announcing = p;
    announcing.layers.progress = progress;
    run_cell(announcing, overrides, stream);
  };
  const rnn::BackwardPass pass{at_once == layers.instances ? &plan : nullptr,
                               estimate_step_cycles(plan, layers, stream.device()), launch};
  const rnn::GradientFactors factors{
      .shape = {layers.instances, layers.directions, 0, layers.units, gradient.gates, false, true},
      .h_prev = p.arrays.sequences[gradient.operand],
      .d_gates = p.arrays.sequences[gradient.d_product],
      .ascends = {!p.arrays.reverse, !p.arrays.reverse},
      .time_major = true};
  rnn::launch_beside(pass, layers, factors, gradient.wanted, stream);
}

}  // namespace seqops::scan

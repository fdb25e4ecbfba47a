// Lists the wide kernel's plans.
#include <set>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

constexpr int kMostCluster = 8;
constexpr int kMostSharers = 2;

// ptxas wants a wgmma's accumulators to fit the registers that a thread has at launch.
bool has_registers(const WidePlan& wide) {
  return wide.gemm_registers() <= wide.launch_registers();
}

// A few spilled registers would cost more than holding the states saves.
bool has_room_for_states(const WidePlan& wide, const Shape& shape) {
  const int others = element_bytes(shape.format) == 2 ? 104 : 136;
  return others + 2 * kUnitsPerThread * wide.visits() <= wide.cell_registers();
}

// Backward, multicast was measured to gain only where it leaves a single reader for each weight.
bool can_share(const WidePlan& wide, const Shape& shape) {
  if (shape.backward && wide.sharers > 1) return wide.row_groups == wide.sharers;
  return wide.row_groups % wide.sharers == 0;
}

class WideSearch {
 public:
  WideSearch(const Shape& shape, const Device& device, int64_t workspace_bytes,
             const Overrides& fixed)
      : shape_(shape), device_(device), workspace_bytes_(workspace_bytes), fixed_(fixed) {}

  std::vector<Plan> run() {
    const int size = element_bytes(shape_.format);
    const int k_bytes = shape_.units * size * (shape_.backward ? shape_.gates : 1);
    WidePlan wide{.sum_bytes = shape_.backward ? size : 4};
    for (wide.splits = 1; wide.splits <= kMostCluster; wide.splits *= 2) {
      wide.stages = ceil_div(k_bytes, kLineBytes * wide.splits);
      if (!allows(fixed_.splits, wide.splits)) continue;
      if ((wide.splits - 1) * wide.stages * kLineBytes >= k_bytes) continue;
      for (wide.sharers = 1; wide.sharers <= kMostSharers; ++wide.sharers) {
        if (wide.cluster() <= kMostCluster && allows(fixed_.sharers, wide.sharers))
          try_columns(wide);
      }
    }
    return found_;
  }

 private:
  void try_columns(WidePlan wide) {
    const int gates = shape_.backward ? 1 : shape_.gates;
    const int fewest = round_up(gates * kUnitsPerThread, 16);
    for (int columns = fewest; columns <= kMaxWideColumns; columns += 16) {
      const int most_units = columns / gates / kUnitsPerThread * kUnitsPerThread;
      wide.column_tiles = ceil_div(shape_.units, most_units);
      wide.units = round_up(ceil_div(shape_.units, wide.column_tiles), kUnitsPerThread);
      wide.columns = round_up(gates * wide.units, 16);
      if (wide.columns == columns) try_row_groups(wide);
    }
  }

  // Layers run in waves, and those of one wave share the card.
  void try_row_groups(WidePlan wide) {
    const int cluster = wide.cluster();
    const int blocks = cluster > 1 ? cluster * device_.clusters[cluster] : device_.multiprocessors;
    const int groups = blocks / (wide.column_tiles * wide.splits);
    std::set<int> shares;
    for (int layers = 1; layers <= std::min(groups, shape_.layers()); ++layers)
      shares.insert(groups / layers);
    for (const int most : shares) {
      for (wide.gemm_groups = 1; wide.gemm_groups <= 2; ++wide.gemm_groups) {
        if (!allows(fixed_.stack, wide.gemm_groups)) continue;
        const int fewest = ceil_div(shape_.rows, most * wide.gemm_groups * kWideRows);
        // A second turn hides the first one's exchange.
        for (const int turns : std::set{fewest, std::max({fewest, 2, fixed_.tiles})}) {
          wide.rows = round_up(ceil_div(shape_.rows, most * wide.gemm_groups * turns), 8);
          wide.row_groups = ceil_div(shape_.rows, turns * wide.turn_rows());
          wide.turns = ceil_div(shape_.rows, wide.row_groups * wide.turn_rows());
          wide.cell_groups = 2;
          if (!has_registers(wide)) wide.cell_groups = 1;
          if (has_registers(wide) && wide.turns == turns && allows(fixed_.tiles, turns) &&
              can_share(wide, shape_))
            try_rings(wide, std::min(groups / wide.row_groups, shape_.layers()));
        }
      }
    }
  }

  // A deeper ring hides more of L2's latency, and leaves room for fewer held stages.
  void try_rings(WidePlan wide, int layers_at_once) {
    wide.holds_states = has_room_for_states(wide, shape_);
    // With a second copy, neither warpgroup waits for the other's cells. That repays the shared
    // memory only for 16-bit sums, and where another turn follows.
    wide.sums_copies = wide.sum_bytes == 2 && wide.turns > 1 ? wide.gemm_groups : 1;
    bool holds_all = false;
    for (wide.slots = std::min(kMaxWideSlots, wide.turns * wide.stages + 1);
         wide.slots >= 2 && !holds_all; --wide.slots) {
      wide.held_stages = std::min(wide.stages, device_.shared_bytes / wide.weight_bytes());
      while (wide.held_stages > 0 && wide.shared_bytes() > device_.shared_bytes) --wide.held_stages;
      holds_all = wide.held_stages == wide.stages;
      if (!holds_all || wide.sharers == 1) add(wide, layers_at_once);
    }
  }

  void add(const WidePlan& wide, int layers_at_once) {
    Plan plan{{Scope::kWide}};
    plan.wide = wide, plan.shared_bytes = wide.shared_bytes();
    plan.groups_at_once = std::min<int64_t>(layers_at_once, workspace_bytes_ / wide.layer_bytes());
    plan.workspace_bytes = plan.groups_at_once * wide.layer_bytes();
    if (plan.groups_at_once == 0 || plan.shared_bytes > device_.shared_bytes) return;
    plan.cycles = estimate_cycles(plan, shape_, device_, kPlannedSteps);
    found_.push_back(plan);
  }

  const Shape& shape_;
  const Device& device_;
  const int64_t workspace_bytes_;
  const Overrides& fixed_;
  std::vector<Plan> found_;
};

}  // namespace

std::vector<Plan> wide_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                             const Overrides& overrides) {
  const bool fits =
      device.architecture().has_wgmma() && shape.format != Format::kFloat32 && shape.units % 8 == 0;
  if (!fits || !overrides.allows_scope(Scope::kWide)) return {};
  return WideSearch(shape, device, workspace_bytes, overrides).run();
}

}  // namespace seqops::rnn

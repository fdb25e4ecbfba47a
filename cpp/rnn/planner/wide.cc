// Lists the wide kernel's plans.
#include <set>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

// ptxas wants a wgmma's accumulators to fit the registers that a thread has at launch.
bool has_registers(const WidePlan& wide) {
  return wide.gemm_registers() <= wide.launch_registers();
}

class WideSearch {
 public:
  WideSearch(const Shape& shape, const Device& device, int64_t workspace_bytes,
             const Overrides& fixed)
      : shape_(shape), device_(device), workspace_bytes_(workspace_bytes), fixed_(fixed) {}

  std::vector<Plan> run() {
    const int size = element_bytes(shape_.format), gates = shape_.backward ? 1 : shape_.gates;
    const int k_bytes = shape_.units * size * (shape_.backward ? shape_.gates : 1);
    WidePlan wide{.sum_bytes = shape_.backward ? size : 4};
    for (wide.splits = 1; wide.splits <= 8; wide.splits *= 2) {
      wide.stages = ceil_div(k_bytes, kLineBytes * wide.splits);
      if (!allows(fixed_.splits, wide.splits)) continue;
      if ((wide.splits - 1) * wide.stages * kLineBytes >= k_bytes) continue;
      const int fewest = round_up(gates * kUnitsPerThread, 16);
      for (int columns = fewest; columns <= kMaxWideColumns; columns += 16) {
        wide.column_tiles =
            ceil_div(shape_.units, columns / gates / kUnitsPerThread * kUnitsPerThread);
        wide.units = round_up(ceil_div(shape_.units, wide.column_tiles), kUnitsPerThread);
        wide.columns = round_up(gates * wide.units, 16);
        if (wide.columns == columns) try_row_groups(wide);
      }
    }
    return found_;
  }

 private:
  // Layers run in waves, and those of one wave share the card.
  void try_row_groups(WidePlan wide) {
    const int clusters = wide.splits > 1 ? device_.clusters[wide.splits] : device_.multiprocessors;
    const int groups = clusters / wide.column_tiles;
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
          if (has_registers(wide) && wide.turns == turns && allows(fixed_.tiles, turns))
            try_rings(wide, std::min(groups / wide.row_groups, shape_.layers()));
        }
      }
    }
  }

  // A deeper ring hides more of L2's latency, and leaves room for fewer held stages.
  void try_rings(WidePlan wide, int layers_at_once) {
    bool holds_all = false;
    for (wide.slots = std::min(kMaxWideSlots, wide.turns * wide.stages + 1);
         wide.slots >= 2 && !holds_all; --wide.slots) {
      wide.held_stages = std::min(wide.stages, device_.shared_bytes / wide.weight_bytes());
      while (wide.held_stages > 0 && wide.shared_bytes() > device_.shared_bytes) --wide.held_stages;
      holds_all = wide.held_stages == wide.stages;
      add(wide, layers_at_once);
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

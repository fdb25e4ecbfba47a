// Lists the fused kernel's plans.
#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

constexpr int kMostBlocks = 4, kMostRows = 32, kMostResident = 3, kMostStages = 5;
// The driver adds this to each block's shared memory.
constexpr int kReservedBytes = 1024;

// About what a multiplying thread needs.
int needed_registers(const FusedPlan& plan) {
  const int cells = plan.rows_per_thread() * plan.units_per_thread();
  const int matrices = plan.matrices() + (!plan.backward && plan.has_split_gate());
  const int per_cell = (plan.backward ? 7 : 2) - plan.has_split_gate();
  return 4 * plan.hidden_wgmmas() + matrices * plan.rows / 2 + cells * per_cell +
         plan.units_per_thread() * plan.biases * (1 + plan.backward) + 16;
}

// Takes the deepest ring that fits. Backward, one stage is multiplied and another prepared while a
// third loads.
bool lay_out_ring(FusedPlan& plan, const Device& device) {
  const int room = (device.shared_bytes + kReservedBytes) / plan.resident_blocks - kReservedBytes;
  for (plan.stages = kMostStages; plan.stages >= 2 + plan.backward; --plan.stages) {
    if (plan.shared_bytes() <= room) return true;
  }
  return false;
}

// A cluster keeps its layer's weights, and takes some of its tiles in turn.
Plan spread(const FusedPlan& fused, const Shape& shape, const Device& device) {
  Plan plan{{Scope::kFused}};
  plan.fused = fused, plan.blocks = fused.blocks, plan.shared_bytes = fused.shared_bytes();
  plan.groups_at_once = fused.blocks > 1 ? device.clusters[fused.blocks]
                                         : fused.resident_blocks * device.multiprocessors;
  const int tiles = ceil_div(shape.rows, fused.rows);
  plan.tiles = ceil_div(tiles, std::max(plan.groups_at_once / shape.layers(), 1));
  plan.groups_per_layer = ceil_div(tiles, plan.tiles);
  plan.workspace_bytes = plan.weight_bytes =
      int64_t(shape.layers()) * fused.blocks * fused.weight_bytes();
  plan.cycles = fused_margin(shape.backward) * estimate_cycles(plan, shape, device, kPlannedSteps);
  return plan;
}

}  // namespace

std::vector<Plan> fused_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                              const Overrides& fixed) {
  std::vector<Plan> found;
  const int size = element_bytes(shape.format), sixty_fours = ceil_div(shape.units, kMatrixRows);
  const bool fits = device.architecture().has_wgmma() && shape.format != Format::kFloat32 &&
                    shape.gates > 1 && shape.units % 8 == 0 && sixty_fours <= kMostBlocks &&
                    shape.inputs < device.shared_bytes / kMatrixRows / size;
  if (!shape.may_fuse || !fits || !fixed.allows_scope(Scope::kFused)) return found;
  FusedPlan plan{shape.backward, shape.saves, size,        shape.gates,
                 shape.biases,   shape.units, shape.inputs};
  // Each 64 units get a warpgroup of one block, or a block of a cluster.
  for (const bool clustered : {false, true}) {
    plan.blocks = clustered ? sixty_fours : 1, plan.groups = clustered ? 2 : sixty_fours;
    const bool possible = clustered ? device.clusters[plan.blocks] > 0 : plan.groups <= 2;
    if (!possible || !allows(fixed.splits, plan.blocks)) continue;
    for (plan.rows = 8; plan.rows <= kMostRows; plan.rows += 8) {
      for (plan.resident_blocks = 1; plan.resident_blocks <= (plan.groups > 1 ? 1 : kMostResident);
           ++plan.resident_blocks) {
        if (allows(fixed.tiles, plan.rows / 8) && allows(fixed.stack, plan.resident_blocks) &&
            needed_registers(plan) <= plan.cell_registers() && lay_out_ring(plan, device))
          found.push_back(spread(plan, shape, device));
      }
    }
  }
  std::erase_if(found, [&](const Plan& each) { return each.workspace_bytes > workspace_bytes; });
  return found;
}

int64_t fused_forward_bytes(const Shape& shape, const Device& device, const Overrides& overrides) {
  const std::vector<Plan> plans = fused_plans(shape, device, INT64_MAX, overrides);
  if (plans.empty()) return 0;
  if (overrides.scope.empty()) {
    Shape apart = shape;
    apart.may_fuse = false, apart.inputs = 0;
    const Plan other = choose_plan(apart, device, full_workspace_bytes(apart), {});
    // The estimates are for training, where the stores hold up the compact kernel most.
    const float share = other.scope == Scope::kCompact && !shape.saves ? 0.7f : 1;
    const float cycles = share * other.cycles + estimate_input_gemm_cycles(shape, kPlannedSteps);
    if (cycles <= std::ranges::min(plans, {}, &Plan::cycles).cycles) return 0;
  }
  return std::ranges::max(plans, {}, &Plan::workspace_bytes).workspace_bytes / shape.instances;
}

}  // namespace seqops::rnn

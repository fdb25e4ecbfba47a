// Lists the compact kernel's plans.
#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

constexpr int kMostResidentBlocks = 8;

// About what a thread needs for a built-in cell.
int needed_registers(const Plan& plan, const Shape& shape) {
  return 36 + plan.units_per_thread * (shape.backward ? 20 : 16) +
         fetched_registers(plan, shape, shape.gates + 3 * shape.backward);
}

// Fills in the block's layout, from `units_per_thread`.
void lay_out(Plan& plan, const Shape& shape) {
  const int warp_units = 32 / kCompactRows * plan.units_per_thread;
  const int gates_of_sums = shape.backward ? 1 : shape.gates;
  const int operand_gates = shape.backward ? shape.gates : 1;
  plan.gemm_warps = ceil_div(shape.units, warp_units);
  plan.tile_threads = 32 * plan.gemm_warps, plan.units = warp_units * plan.gemm_warps;
  plan.stack = plan.units_per_thread * gates_of_sums;
  plan.chunks = ceil_div(plan.units * operand_gates * element_bytes(shape.format), kChunkBytes);
  // The odd stride puts neighbouring rows in different banks.
  plan.operand_stride = plan.chunks * kChunkBytes | kChunkBytes;
  plan.operand_bytes = kCompactRows * plan.operand_stride;
  plan.shared_bytes = 2 * plan.operand_bytes;
  plan.workspace_bytes = plan.weight_bytes =
      int64_t(shape.layers()) * plan.chunks * plan.stack * plan.tile_threads * kVectorBytes;
}

// More rows or more blocks on a multiprocessor make a step slower, so they must save a wave.
void add_plans(Plan plan, const Shape& shape, const Device& device, std::vector<Plan>& found) {
  const int needed = needed_registers(plan, shape);
  int64_t fewest_waves = INT64_MAX;
  for (plan.resident_blocks = 1;
       plan.resident_blocks <= kMostResidentBlocks && compact_cell_registers(plan) >= needed;
       ++plan.resident_blocks) {
    plan.groups_at_once = plan.resident_blocks * device.multiprocessors;
    for (plan.rows = 1; plan.rows <= kCompactRows; ++plan.rows) {
      plan.groups_per_layer = ceil_div(shape.rows, plan.rows);
      const int64_t waves =
          ceil_div(int64_t(plan.groups_per_layer) * shape.layers(), plan.groups_at_once);
      if (waves >= fewest_waves) continue;
      fewest_waves = waves;
      plan.cycles =
          compact_margin(shape.format) * estimate_cycles(plan, shape, device, kPlannedSteps);
      found.push_back(plan);
    }
  }
}

}  // namespace

int compact_cell_registers(const Plan& plan) {
  const int warps_per_scheduler = ceil_div(plan.gemm_warps * plan.resident_blocks, 4);
  return std::min(512 / warps_per_scheduler / 8 * 8, 255) - 4 * plan.chunks * plan.stack;
}

int fetched_registers(const Plan& plan, const Shape& shape, int loads) {
  const int words = ceil_div(plan.units_per_thread * element_bytes(shape.format), 4);
  return 2 * (plan.fetch_depth - 1) * loads * words;
}

std::vector<Plan> compact_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                                const Overrides& overrides) {
  std::vector<Plan> found;
  if (!overrides.allows_scope(Scope::kCompact) || shape.units > 256) return found;
  for (const int units_per_thread : {1, 2}) {
    if (!allows(overrides.units_per_thread, units_per_thread) || units_per_thread > shape.units)
      continue;
    Plan plan{{.scope = Scope::kCompact, .blocks = 1, .tiles = 1}};
    plan.units_per_thread = units_per_thread;
    lay_out(plan, shape);
    if (plan.workspace_bytes > workspace_bytes) continue;
    for (plan.fetch_depth = 4 / units_per_thread; plan.fetch_depth > 0; plan.fetch_depth /= 2)
      add_plans(plan, shape, device, found);
  }
  return found;
}

}  // namespace seqops::rnn

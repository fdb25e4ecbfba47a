#include <algorithm>

#include "rnn/plan.h"

namespace seqops::rnn {

// A step takes as long as one tile's round trip, or as all tiles need of the busiest resource.
float estimate_cycles(const Plan& plan, const Shape& shape) {
  const bool exact = shape.format == Format::kFloat32;
  const float mmas = 2.f * plan.passes * plan.chunks * plan.held.stack;
  const float spilled = plan.spilled_slots() * plan.held.stack;
  const float tensor = mmas * (plan.product_warps > 4 ? 14.4f : 10.f) * (exact ? 3.3f : 1.f);
  const float loads = plan.product_warps * (4 * plan.passes * plan.chunks + 8 * spilled);
  const float product = std::max(tensor, loads) + 0.3f * loads + plan.passes * (30 + 8 * plan.held.stack);

  const float sources = shape.backward ? plan.blocks * plan.slices : 2 * plan.slices;
  const float work = (10 + 15 * shape.gates()) * (exact ? 2.5f : 1.f) * plan.strand;
  const float urgent = sources * (2 + 2.f * plan.strand) + (shape.backward ? 0.3f : 1.f) * work;
  const float all_cells = urgent + 80 + (shape.backward ? 1.5f : 0.3f) * work;
  const float cell_warps = ceil_div(plan.tile_threads / 32, 4);
  const float all_cell_warps = ceil_div(plan.tiles * plan.tile_threads / 32, 4);

  const float bytes = float(plan.blocks) * plan.rows * plan.units * element_bytes(shape.format) *
                      (shape.backward ? plan.slices : 1);
  float latency = 0, transfer = 0;
  if (plan.home == Home::kCluster) latency = 300, transfer = bytes / 18;
  if (plan.home == Home::kGrid) latency = 1200, transfer = bytes / (shape.backward ? 14 : 50);

  const float trip = 220 + product + cell_warps * urgent + latency + transfer;
  const float busiest = std::max(
      {plan.tiles * (product + 60), plan.tiles * transfer, all_cell_warps * all_cells * 1.3f});
  const float step = std::max(trip, busiest) + 0.15f * std::min(trip, busiest);
  const float waves = ceil_div(int64_t(plan.teams_per_layer) * shape.layers(), plan.teams_at_once);
  return waves * (5000 + plan.product_warps * mmas * 15 + step * shape.steps);
}

}  // namespace seqops::rnn

#include "rnn/planner/plan.h"

#include <algorithm>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

Plan streamed(const Shape& shape, const Device& device) {
  Plan plan{{Scope::kStreamed}};
  plan.cycles = estimate_cycles(plan, shape, device, kPlannedSteps);
  plan.workspace_bytes = streamed_plan(shape, device).workspace_bytes;
  return plan;
}

}  // namespace

std::vector<Plan> all_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                            const Overrides& overrides) {
  if (shape.inputs) return fused_plans(shape, device, workspace_bytes, overrides);
  std::vector<Plan> plans;
  for (PlanLister* list : {compact_plans, persistent_plans, wide_plans, fused_plans})
    std::ranges::copy(list(shape, device, workspace_bytes, overrides), std::back_inserter(plans));
  // The streamed kernel is also the last resort, and then reports what it lacks when it is run.
  Plan last = streamed(shape, device);
  if (std::ranges::count(plans, Scope::kWide, &Plan::scope)) last.cycles *= kStreamedMargin;
  const bool fits = shape.units % 8 == 0 && last.workspace_bytes <= workspace_bytes;
  if (overrides.allows_scope(Scope::kStreamed) && (fits || plans.empty())) plans.push_back(last);
  return plans;
}

Plan choose_plan(const Shape& shape, const Device& device, int64_t workspace_bytes,
                 const Overrides& overrides) {
  const std::vector<Plan> plans = all_plans(shape, device, workspace_bytes, overrides);
  if (plans.empty() && shape.inputs) throw std::runtime_error(kLoweredForHopper);
  if (plans.empty())
    throw std::runtime_error("this layer does not fit the scope " + overrides.scope);
  return std::ranges::min(plans, {}, &Plan::cycles);
}

int instances_at_once(const Shape& shape, const Device& device, int64_t workspace_bytes,
                      const Overrides& overrides) {
  const int64_t full = full_workspace_bytes(shape);
  if (shape.instances == 1 || shape.inputs || workspace_bytes >= full) return shape.instances;
  const int64_t per_instance =
      ceil_div(choose_plan(shape, device, full, overrides).workspace_bytes, shape.instances);
  const int64_t most = std::max<int64_t>(workspace_bytes / per_instance, 1);
  return ceil_div(shape.instances, ceil_div(int64_t(shape.instances), most));
}

std::array<WorkspaceTerm, 4> workspace_terms(int gates, int units, int directions,
                                             int element_bytes, bool backward) {
  constexpr int64_t kMostBlocks = 160, kMostPersistentBytes = kMostBlocks * 352 * 1024;
  // The weights, packed for a persistent kernel or in whole tiles for the streamed one.
  const int64_t padded = units + 64, tiled = round_up(units, kStreamedTile);
  const int64_t packed = 3 * gates * padded * padded * element_bytes / 2 + 128 * 1024;
  const int64_t column_tiles = tiled / kStreamedTile;
  const int64_t counters = (1 + column_tiles) * kCounterBytes;
  const int64_t weights =
      std::max(gates * tiled * tiled * element_bytes, std::min(packed, kMostPersistentBytes));

  // Streamed: two copies of a row's operand, its share of the counters, and backward its sums.
  // Those have more splits only while each split of each tile can have a block of its own.
  const int64_t row_bytes = int64_t(units) * element_bytes;
  const int64_t streamed = 2 * round_up((backward ? gates : 1) * row_bytes, kLineBytes) +
                           ceil_div(counters, kStreamedTile) + backward * row_bytes;
  const int64_t splits = backward * (kMaxStreamedSplits - 1) * row_bytes;
  const int64_t split_rows =
      ceil_div(kMostBlocks * kStreamedTile, (kMaxStreamedSplits - 1) * column_tiles * directions);
  // The narrowest rows would fill a fraction of a line. A block always has room for their weights.
  const int64_t streamed_rows = units < 16 ? 1 << 15 : INT32_MAX;

  // Grid: two mailboxes for each block that a row's block group can have.
  const int64_t group = std::min<int64_t>(ceil_div(units, 8), kMostBlocks);
  const int64_t grid_rows = ceil_div(kMostBlocks * 4 * kTileRows, group * directions);
  return {{{directions * (weights + counters), 1},
           {directions * streamed, streamed_rows},
           {directions * splits, split_rows},
           {directions * group * 2 * padded * element_bytes, grid_rows}}};
}

int64_t full_workspace_bytes(const Shape& shape) {
  int64_t total = 0;
  for (const auto [bytes, most_rows] :
       workspace_terms(shape.gates, shape.units, shape.directions, element_bytes(shape.format),
                       shape.backward)) {
    total += bytes * std::min<int64_t>(shape.rows, most_rows);
  }
  return shape.instances * total;
}

}  // namespace seqops::rnn

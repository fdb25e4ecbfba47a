#include "rnn/planner/weight_gradient.h"

#include <cmath>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

constexpr int kMostMultiprocessors = 132, kLeastChunks = 3, kMostChunks = 16;
static_assert(kMostChunks * sizeof(uint32_t) <= kProgressBytes);
// In cycles: a round's wgmmas for one pair of panels, a panel's way from L2, the partial sums of
// one pair, and what the backward pass loses by announcing a chunk.
constexpr float kProductCycles = 150, kPanelCycles = 245, kSumsCycles = 800, kChunkCycles = 2300;
// The early splits count on only this much of the pass's estimate. Were it too high, everything
// would wait for them.
constexpr float kCaution = 0.95f;

float round_cycles(GradientTile tile) {
  return std::max(kProductCycles * tile.left * tile.right, kPanelCycles * (tile.left + tile.right));
}

GradientPlan with_tile(const GradientShape& shape, GradientTile tile, int multiprocessors) {
  const int64_t tiles = int64_t(shape.layers()) * ceil_div(shape.left_panels(), tile.left) *
                        ceil_div(shape.right_panels(), tile.right);
  return {tile, tiles, int(std::max<int64_t>(multiprocessors / tiles, 1))};
}

// Of each late split, if the early ones have a head start of that many and all end together.
float late_rounds(const GradientPlan& plan, float rounds, float head_start) {
  return std::max(rounds - plan.early_splits * head_start, 0.f) / plan.splits;
}

GradientSchedule overlapped(const GradientPlan& plan, int rows, int steps, float pass_cycles) {
  // More chunks let the early splits start sooner, and leave less for after the pass.
  const float all_cycles = float(rows) * steps / kPanelSide * round_cycles(plan.tile) / plan.splits;
  const int chunks =
      std::clamp(int(std::sqrt(all_cycles / kChunkCycles)), kLeastChunks, kMostChunks);
  GradientSchedule found{rows, steps, 1, plan.splits, plan.early_splits};
  for (GradientSchedule other = found; other.panel_steps <= std::min(kPanelSide, steps / chunks);
       other.panel_steps *= 2) {
    if (other.rounds() <= found.rounds()) found = other;
  }
  found.chunk_steps = round_up(ceil_div(steps, chunks), found.panel_steps);
  const int announced_steps = (steps - 1) / found.chunk_steps * found.chunk_steps;
  const float head_start =
      kCaution * pass_cycles * (steps - found.chunk_steps) / steps / round_cycles(plan.tile);
  const int late = std::ceil(found.late_splits() * late_rounds(plan, found.rounds(), head_start));
  found.early_rounds = std::clamp(found.rounds() - late, 0,
                                  announced_steps / found.panel_steps * found.row_rounds());
  return found;
}

// From the end of the backward pass, had it announced nothing.
float cycles_after(const GradientSchedule& schedule, GradientTile tile) {
  const int chunks = ceil_div(schedule.steps, schedule.chunk_steps);
  return float(schedule.rounds() - schedule.early_rounds) / schedule.late_splits() *
             round_cycles(tile) +
         (schedule.early_splits > 0) * (chunks + 2) * kChunkCycles;
}

}  // namespace

// Larger tiles read less from L2, but have more partial sums to write and add up.
GradientPlan plan_gradients(const GradientShape& shape, int multiprocessors) {
  constexpr float kPlannedRounds = 512;
  GradientTile best{};
  float least = INFINITY;
  for (GradientTile tile{1}; tile.left <= kMostLeftPanels; ++tile.left) {
    for (tile.right = 1; tile.right <= std::min(kMostRightPanels, kMostProducts / tile.left);
         ++tile.right) {
      const GradientPlan plan = with_tile(shape, tile, kMostMultiprocessors);
      const float block =
          kPlannedRounds / plan.splits * round_cycles(tile) + kSumsCycles * tile.left * tile.right;
      const float cycles = ceil_div(plan.tiles, kMostMultiprocessors) * block;
      if (cycles < least) least = cycles, best = tile;
    }
  }
  return with_tile(shape, best, std::min(multiprocessors, kMostMultiprocessors));
}

GradientPlan plan_gradients(const GradientShape& shape, const Device& device, const Plan& pass) {
  GradientPlan plan = plan_gradients(shape, device.multiprocessors);
  const int64_t idle =
      device.multiprocessors - int64_t(shape.layers()) * pass.groups_per_layer * pass.blocks;
  if (announcing_warps(pass) > 0)
    plan.early_splits = std::clamp<int64_t>(idle / plan.tiles, 0, plan.splits / 2);
  return plan;
}

int64_t gradient_workspace_bytes(const GradientShape& shape) {
  const int64_t splits = plan_gradients(shape, kMostMultiprocessors).splits;
  return kProgressBytes + splits * shape.directions * shape.layer_floats() * sizeof(float);
}

float cycles_with_gradients(const Plan& pass, const GradientPlan& plan, int rows) {
  const float round = round_cycles(plan.tile), rounds = float(rows) * kPlannedSteps / kPanelSide;
  return pass.cycles + round * late_rounds(plan, rounds, 0.75f * pass.cycles / round);
}

GradientSchedule schedule_gradients(const GradientPlan& plan, int rows, int steps,
                                    float pass_cycles) {
  // With all rows as one, no panel is part empty.
  const int positions = rows * steps;
  const GradientSchedule after{1, positions, kPanelSide, plan.splits, 0, 0, positions};
  if (plan.early_splits == 0) return after;
  const GradientSchedule beside = overlapped(plan, rows, steps, pass_cycles);
  return cycles_after(beside, plan.tile) < cycles_after(after, plan.tile) ? beside : after;
}

}  // namespace seqops::rnn

#include "rnn/planner/weight_gradient.h"

#include <cmath>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

constexpr int kMostMultiprocessors = 132, kLeastChunks = 3, kMostChunks = 16;
static_assert(kMostChunks * sizeof(uint32_t) <= GradientPlan::kQueueStart);
// In cycles: a round's wgmmas for one pair of panels, a panel's way from L2, the partial sums of
// one pair, and what the backward pass loses by announcing a chunk.
constexpr float kProductCycles = 150, kPanelCycles = 245, kSumsCycles = 800, kChunkCycles = 2300;
// The early splits count on only this much of the pass's estimate. Were it too high, everything
// would wait for them.
constexpr float kCaution = 0.95f;
// With more pairs of panels than this, a layer's tiles outnumber the idle multiprocessors.
constexpr int kMostPairs = 400;
// Of a split. Fewer would not repay its partial sums. A queue's longer splits would end unevenly.
constexpr int kLeastRounds = 6, kQueuedRounds = 40;

float round_cycles(GradientTile tile) {
  return std::max(kProductCycles * tile.left * tile.right, kPanelCycles * (tile.left + tile.right));
}

bool needs_queue(const GradientShape& shape) {
  return int64_t(shape.directions) * shape.left_panels() * shape.right_panels() > kMostPairs;
}

int splits_of(const GradientPlan& plan) { return std::max<int64_t>(plan.blocks / plan.tiles, 1); }

// For a whole sequence, with that tile. Larger tiles read less from L2, but have more partial sums
// to write and add up.
float planned_cycles(const GradientShape& shape, GradientTile tile) {
  constexpr float kPlannedRounds = 512;
  const GradientPlan plan{tile, tile.count(shape), kMostMultiprocessors};
  if (needs_queue(shape)) return plan.tiles * round_cycles(tile);
  const float block =
      kPlannedRounds / splits_of(plan) * round_cycles(tile) + kSumsCycles * tile.left * tile.right;
  return ceil_div(plan.tiles, kMostMultiprocessors) * block;
}

// Of a round of every tile, on one multiprocessor.
float work_cycles(const GradientPlan& plan) { return plan.tiles * round_cycles(plan.tile); }

// With the panels that need the fewest rounds, of up to `most_steps` steps each.
GradientSchedule with_panels(const GradientExtent& extent, int most_steps) {
  GradientSchedule best{extent.rows, extent.steps, 1};
  for (GradientSchedule other = best; other.panel_steps <= std::min(kPanelSide, most_steps);
       other.panel_steps *= 2) {
    if (other.rounds() <= best.rounds()) best = other;
  }
  return best;
}

GradientSchedule in_chunks(const GradientExtent& extent, int wanted_chunks) {
  const int chunks = std::clamp(wanted_chunks, kLeastChunks, kMostChunks);
  GradientSchedule found = with_panels(extent, extent.steps / chunks);
  found.chunk_steps = round_up(ceil_div(extent.steps, chunks), found.panel_steps);
  return found;
}

// With all rows as one, no panel is part empty.
GradientSchedule in_one_chunk(const GradientExtent& extent) {
  GradientSchedule found = with_panels(
      extent.is_dense ? GradientExtent{1, extent.rows * extent.steps} : extent, kPanelSide);
  found.chunk_steps = found.steps;
  return found;
}

GradientSchedule after_the_pass(const GradientPlan& plan, const GradientExtent& extent) {
  GradientSchedule found = in_one_chunk(extent);
  const int rounds = ceil_div(extent.rows * extent.steps, kPanelSide);
  found.splits = std::min(splits_of(plan), ceil_div(rounds, kLeastRounds));
  return found;
}

GradientSchedule beside_the_pass(const GradientPlan& plan, const GradientExtent& extent) {
  // More chunks let the early splits start sooner, and leave less for after the pass.
  const int steps = extent.steps, splits = splits_of(plan);
  const float round = round_cycles(plan.tile), rounds = float(extent.rows) * steps / kPanelSide;
  GradientSchedule found = in_chunks(extent, std::sqrt(rounds * round / splits / kChunkCycles));
  found.splits = splits, found.early_splits = plan.early_blocks / plan.tiles;
  // The early splits have a head start of so many rounds, and all splits should end together.
  const float head_start = kCaution * extent.step_cycles * (steps - found.chunk_steps) / round;
  const float each_late = std::max(found.rounds() - found.early_splits * head_start, 0.f) / splits;
  const int announced_steps = (steps - 1) / found.chunk_steps * found.chunk_steps;
  found.early_rounds = std::clamp<int>(found.rounds() - std::ceil(found.late_splits() * each_late),
                                       0, announced_steps / found.panel_steps * found.row_rounds());
  return found;
}

// From the end of the backward pass, had it announced nothing.
float cycles_after(const GradientSchedule& schedule, GradientTile tile) {
  const int chunks = ceil_div(schedule.steps, schedule.chunk_steps);
  return float(schedule.rounds() - schedule.early_rounds) / schedule.late_splits() *
             round_cycles(tile) +
         (schedule.early_splits > 0) * (chunks + 2) * kChunkCycles;
}

// A chunk has a whole number of splits, or nearly, so that the first need not wait for two.
GradientSchedule in_a_queue(const GradientPlan& plan, const GradientExtent& extent) {
  const int all_splits = ceil_div(extent.rows * extent.steps, kPanelSide * kQueuedRounds);
  GradientSchedule found = plan.early_blocks ? in_chunks(extent, all_splits) : in_one_chunk(extent);
  const int chunk_rounds = ceil_div(found.chunk_steps, found.panel_steps) * found.row_rounds();
  found.queued_rounds = ceil_div(chunk_rounds, std::max(chunk_rounds / kQueuedRounds, 1));
  found.splits = ceil_div(found.rounds(), found.queued_rounds);
  return found;
}

GradientPlan plan_alone(const GradientShape& shape, int multiprocessors) {
  GradientTile best{1, 1};
  for (GradientTile tile{1}; tile.left <= kMostLeftPanels; ++tile.left) {
    for (tile.right = 1; tile.right <= std::min(kMostRightPanels, kMostProducts / tile.left);
         ++tile.right) {
      if (planned_cycles(shape, tile) < planned_cycles(shape, best)) best = tile;
    }
  }
  return {best, best.count(shape), std::min(multiprocessors, kMostMultiprocessors),
          needs_queue(shape)};
}

}  // namespace

GradientPlan plan_gradients(const GradientShape& shape, const Device& device, const Plan* pass) {
  GradientPlan plan = plan_alone(shape, device.multiprocessors);
  if (!pass || !announcing_warps(*pass)) return plan;
  const int64_t idle = std::max<int64_t>(plan.blocks - pass->all_blocks(shape), 0);
  plan.early_blocks =
      plan.queued ? idle : std::min<int64_t>(idle / plan.tiles, splits_of(plan) / 2) * plan.tiles;
  return plan;
}

int64_t gradient_workspace_bytes(const GradientShape& shape, int positions) {
  const GradientPlan plan = plan_alone(shape, kMostMultiprocessors);
  const int64_t copies = plan.queued ? 1 : after_the_pass(plan, {1, positions}).splits;
  return plan.counters_bytes() + copies * shape.directions * shape.layer_floats() * sizeof(float);
}

int64_t least_positions(const PlannedGradients& planned) {
  const auto& [shape, plan, rows, step_cycles, is_generated] = planned;
  if (shape.units < 32) return 0;  // too little of a panel would be filled
  const float work = work_cycles(plan) / kPanelSide;
  if (!plan.queued) {
    // XLA has nothing to reorder for a generated cell, so only a good share of hidden time pays.
    const bool hides = plan.early_blocks > 0 && work * rows / plan.blocks > 0.04f * step_cycles;
    if (is_generated && !hides) return 0;
    // A built-in one also gains by reading the gates' gradients once. A GRU gains soonest, as XLA
    // needs a third product for it.
    return shape.has_extra ? 512 : 12288;
  }
  // A large layer gains only what it hides, as our GEMM is slower than cuBLAS's.
  constexpr float kSlower = 0.25f, kFixedCycles = 50000;
  const float hidden = std::min(plan.early_blocks * step_cycles / rows, work);
  const float gain = (hidden - kSlower * work) / plan.blocks;
  return gain > 0 ? std::min(kFixedCycles / gain, 1e12f) : 0;
}

float cycles_with_gradients(const Plan& pass, const GradientPlan& plan, int rows) {
  const float work = work_cycles(plan) * rows * kPlannedSteps / kPanelSide;
  const int64_t blocks = plan.queued ? plan.blocks : splits_of(plan) * plan.tiles;
  return pass.cycles + std::max(work - 0.75f * pass.cycles * plan.early_blocks, 0.f) / blocks;
}

GradientSchedule schedule_gradients(const GradientPlan& plan, const GradientExtent& extent) {
  if (plan.queued) return in_a_queue(plan, extent);
  const GradientSchedule after = after_the_pass(plan, extent);
  if (plan.early_blocks == 0 || after.splits < splits_of(plan)) return after;
  const GradientSchedule beside = beside_the_pass(plan, extent);
  return cycles_after(beside, plan.tile) < cycles_after(after, plan.tile) ? beside : after;
}

}  // namespace seqops::rnn

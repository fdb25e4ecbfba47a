// Chooses the kernel for a shape, and how it divides the work. Needs no GPU.
#pragma once

#include <vector>

#include "host/device.h"
#include "rnn/kernels/fused_plan.h"
#include "rnn/kernels/persistent_plan.h"
#include "rnn/kernels/streamed_plan.h"
#include "rnn/kernels/wide_plan.h"

namespace seqops::rnn {

constexpr std::array<std::string_view, 7> kScopeNames{"block", "cluster", "grid", "streamed",
                                                      "wide",  "compact", "fused"};

constexpr char kLoweredForHopper[] = "this program was lowered for Hopper: lower it on this card";

// The kernels take 1, 2, 4 or a multiple of 8 units.
constexpr int padded_units(int units) {
  return units <= 2 ? units : round_up(units, units <= 4 ? 4 : 8);
}

// Tests can fix any of these. Zero or empty leaves the choice free. For the wide kernel, `tiles`
// fixes its turns and `stack` its GEMM warpgroups, and only it has sharers. For the fused one,
// `tiles` fixes its rows in eights, `stack` its blocks on a multiprocessor, and `splits` those of a
// cluster.
struct Overrides {
  std::string scope;
  int tiles, units_per_thread, stack, splits, sharers;
  auto operator<=>(const Overrides&) const = default;

  bool allows_scope(Scope other) const { return scope.empty() || scope == kScopeNames[int(other)]; }
};

inline bool allows(int fixed, int value) { return fixed == 0 || fixed == value; }

// Of a `KernelPlan`, the streamed and wide kernels have only `scope`. For the wide kernel,
// `groups_at_once` counts layers. The fused kernel also has `blocks`, and `tiles`, which each
// cluster takes in turn.
struct Plan : KernelPlan {
  WidePlan wide;
  FusedPlan fused;
  int groups_per_layer, groups_at_once;
  int shared_bytes;
  int64_t weight_bytes, workspace_bytes;
  float cycles;  // the estimate that the choice rests on

  // Of a persistent or fused pass, in all its waves.
  int64_t all_blocks(const auto& shape) const {
    return int64_t(shape.layers()) * groups_per_layer * blocks;
  }
};

inline StreamedPlan streamed_plan(const Shape& shape, const Device& device) {
  return {shape, device.multiprocessors, device.shared_bytes};
}

// Every plan that fits: of one kernel, or of all.
using PlanLister = std::vector<Plan>(const Shape& shape, const Device& device,
                                     int64_t workspace_bytes, const Overrides& overrides);
PlanLister compact_plans, persistent_plans, wide_plans, fused_plans, all_plans;

// The workspace for one instance of a fused forward pass, with any of its plans. It is 0 if XLA's
// product and another kernel would be faster.
int64_t fused_forward_bytes(const Shape& shape, const Device& device, const Overrides& overrides);

// Those of a block that announce a backward pass's progress, or 0 if the plan cannot.
inline int announcing_warps(const Plan& plan) {
  if (plan.scope == Scope::kFused) return plan.tiles == 1;
  const bool can = plan.scope == Scope::kBlock || plan.scope == Scope::kCluster;
  return can ? plan.tiles * plan.tile_threads / 32 : 0;
}

// What the weights leave of a thread's registers, in a compact plan.
int compact_cell_registers(const Plan& plan);

// What a thread needs to fetch more than one step ahead, for `loads` values of each unit.
int fetched_registers(const Plan& plan, const Shape& shape, int loads);

// The fastest of them, by their estimates.
Plan choose_plan(const Shape& shape, const Device& device, int64_t workspace_bytes,
                 const Overrides& overrides);

// How many of the shape's instances one launch can take, if they must share `workspace_bytes`.
int instances_at_once(const Shape& shape, const Device& device, int64_t workspace_bytes,
                      const Overrides& overrides);

// The workspace for one instance, enough on any card, is a sum of `bytes * min(rows, most_rows)`.
// In this form it can be worked out for a symbolic batch size.
struct WorkspaceTerm {
  int64_t bytes, most_rows;
};
std::array<WorkspaceTerm, 4> workspace_terms(int gates, int units, int directions,
                                             int element_bytes, bool backward);

// That sum, for all the shape's instances.
int64_t full_workspace_bytes(const Shape& shape);

}  // namespace seqops::rnn

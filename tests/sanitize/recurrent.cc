#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "parts.h"
#include "rnn/launchers.h"
#include "rnn/planner/streamed_plan.h"

namespace seqops::rnn {
namespace {

constexpr CellKind kCells[] = {CellKind::kLstm, CellKind::kGru, CellKind::kElman};
constexpr int64_t kAmpleWorkspace = int64_t(1) << 30;

Problem problem_for(const Shape& s, int64_t workspace_bytes, Buffers& buffers) {
  const bool lstm = s.cell == CellKind::kLstm, gru = s.cell == CellKind::kGru;
  const int64_t rows = s.instances * s.rows, states = rows * s.directions * s.units;
  const auto sequence = [&](int count) {
    return count ? buffers.elements(s.format, states * s.steps * count) : nullptr;
  };
  const auto state = [&](bool has) { return has ? buffers.zeros<float>(states) : nullptr; };
  Problem p{s};
  p.options = {false, INFINITY};
  p.weights = buffers.elements(s.format, s.layers() * s.units * s.units * s.gates());
  p.bias = buffers.zeros<float>(s.layers() * s.biases() * s.units);
  p.lengths = buffers.wild_lengths(rows, s.steps);
  p.resets = buffers.repeated<uint8_t>(rows * s.steps, {0, 0, 1, 0, 0});
  p.gates_in = p.gates_out = sequence(s.gates());
  p.extra_in = p.extra_out = sequence(lstm || gru);
  p.h_prev = sequence(!s.backward || gru), p.y = sequence(1);
  p.h_in = state(true), p.h_out = state(true), p.c_in = state(lstm), p.c_out = state(lstm);
  if (s.backward) p.bias_gradient = buffers.zeros<float>(states * s.biases());
  p.workspace = buffers.zeros<char>(workspace_bytes), p.workspace_bytes = workspace_bytes;
  return p;
}

// Runs the smallest plan for each value of `kind(plan)` that is not yet `covered`.
template <class Kind>
void run_new_plans(const Shape& shape, std::set<std::pair<Scope, int>>& covered, Kind kind) {
  std::vector<Plan> plans = all_plans(shape, current_device(), kAmpleWorkspace, {});
  std::ranges::stable_sort(plans, {},
                           [](const Plan& plan) { return plan.blocks * plan.groups_per_layer; });
  for (const Plan& plan : plans) {
#ifdef SEQOPS_FOR_RACECHECK
    if (plan.tiles > 1) continue;  // see false_alarm.cu
#endif
    if (!covered.emplace(plan.scope, kind(plan)).second) continue;
    Buffers buffers;
    run_persistent(problem_for(shape, plan.workspace_bytes, buffers), plan, nullptr);
  }
}

}  // namespace

void persistent_cells(Format format) {
  for (const bool backward : {false, true}) {
    for (const CellKind cell : kCells) {
      std::set<std::pair<Scope, int>> covered;
      run_new_plans({cell, format, backward, 1, 11, 4, 2, 56}, covered,
                    [](const Plan& plan) { return plan.units_per_thread; });
      // So few units that a block has room for many tiles.
      run_new_plans({cell, format, backward, 1, 23, 4, 1, 16}, covered,
                    [](const Plan& plan) { return -plan.units_per_thread - 8 * (plan.tiles > 2); });
      // Fewer units than a block owns.
      for (const int units : {1, 2, 4}) {
        run_new_plans({cell, format, backward, 1, 11, 4, 2, units}, covered,
                      [&](const Plan& plan) { return 8 * units + plan.units_per_thread; });
      }
    }
  }
}

void persistent_holdings(Format format) {
  for (const bool backward : {false, true}) {
    std::set<std::pair<Scope, int>> covered;
    for (int units = 24; units < 1024; units += 32) {
      for (const CellKind cell : kCells) {
        run_new_plans({cell, format, backward, 1, 2, 3, 1, units}, covered,
                      [](const Plan& plan) { return plan.holding; });
      }
    }
  }
}

void streamed_layers(Format format) {
  // With three multiprocessors, a block serves several tiles.
  Device small = current_device();
  small.multiprocessors = 3;
  for (const bool backward : {false, true}) {
    for (const auto& [cell, rows, units, device] :
         {std::tuple{CellKind::kLstm, 11, 136, current_device()},
          {CellKind::kGru, 131, 40, small},
          {CellKind::kElman, 3, 72, small}}) {
      const Shape shape{cell, format, backward, 1, rows, 3, 2, units};
      Buffers buffers;
      run_streamed(problem_for(shape, StreamedPlan(shape, device).workspace_bytes, buffers), device,
                   nullptr);
    }
  }
}

}  // namespace seqops::rnn

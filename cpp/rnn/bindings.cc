// Gives Python the planner: lowering needs the sizes of buffers, and tests inspect plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "rnn/launchers.h"
#include "rnn/planner/estimate.h"
#include "rnn/planner/input_gemm.h"
#include "rnn/planner/weight_gradient.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace seqops::rnn {
namespace {

nb::list workspace_pairs(int gates, int units, int directions, int element_bytes, bool backward) {
  nb::list pairs;
  for (const auto term : workspace_terms(gates, units, directions, element_bytes, backward))
    pairs.append(nb::make_tuple(term.bytes, term.most_rows));
  return pairs;
}

nb::dict describe_plan(const std::string& card, const std::string& cell, int format, bool backward,
                       int rows, int units, const std::string& scope, int tiles,
                       int units_per_thread, int stack, int splits, int sharers) {
  const auto [gates, biases] = cell_named(cell, Format(format)).counts;
  const Shape shape{gates, biases, Format(format), backward, 1, rows, 1, units};
  const Plan plan = choose_plan(shape, card_named(card), full_workspace_bytes(shape),
                                {scope, tiles, units_per_thread, stack, splits, sharers});
  nb::dict described;
  described["scope"] = std::string(kScopeNames[int(plan.scope)]);
  if (const WidePlan& wide = plan.wide; plan.scope == Scope::kWide) {
    described["blocks"] = wide.column_tiles, described["units"] = wide.units;
    described["splits"] = wide.splits, described["streamed_stages"] = wide.streamed_stages();
    described["holds_states"] = bool(wide.holds_states),
    described["sums_copies"] = wide.sums_copies;
    described["tiles"] = wide.turns, described["rows"] = wide.turn_rows();
    described["groups_per_layer"] = wide.row_groups, described["all_blocks"] = wide.blocks();
  } else {
    described["blocks"] = plan.blocks, described["units"] = plan.units;
    described["tiles"] = plan.tiles, described["rows"] = plan.rows;
    described["resident_blocks"] = plan.resident_blocks;
    described["passes"] = plan.passes, described["shared_slots"] = plan.shared_slots();
    described["groups_per_layer"] = plan.groups_per_layer, described["all_blocks"] = plan.blocks;
  }
  described["groups_at_once"] = plan.groups_at_once;
  described["shared_bytes"] = plan.shared_bytes;
  described["fits_workspace"] = plan.workspace_bytes <= full_workspace_bytes(shape);
  return described;
}

// Lowering cannot count the card's clusters, so it takes any Hopper for an H100.
int64_t fused_bytes(const std::string& cell, int element_bytes, bool saves, int instances, int rows,
                    int directions, int units, int inputs, const std::string& scope) {
  const Format format = element_bytes == 2 ? Format::kBfloat16 : Format::kTensorFloat32;
  const auto [gates, biases] = cell_named(cell, format).counts;
  const Shape shape{gates,      biases, format, false, instances, rows,
                    directions, units,  true,   saves, inputs};
  return fused_forward_bytes(shape, card_named("h100"), {scope});
}

// These are also for an H100.
bool overlaps_inputs(const std::string& cell, int rows, int directions, int units, int inputs,
                     int steps) {
  const auto [gates, biases] = cell_named(cell, Format::kBfloat16).counts;
  const Shape layers{gates, biases, Format::kBfloat16, false, 1, rows, directions, units};
  const Device device = card_named("h100");
  return overlap_pays(layers, inputs, steps, choose_plan(layers, device, INT64_MAX, {}), device);
}

PlannedGradients gradients(int instances, int rows, int directions, int inputs, int units,
                           int gates, bool has_extra, bool has_lengths, const std::string& scope) {
  const GradientShape shape{instances, directions, inputs, units, gates, has_extra};
  const Shape layers{
      gates, gates + has_extra, Format::kBfloat16, true, instances, rows, directions, units, true};
  const Device device = card_named("h100");
  const Plan pass = choose_plan(layers, device, INT64_MAX, {scope});
  return {shape, plan_gradients(shape, device, has_lengths ? nullptr : &pass), rows,
          estimate_step_cycles(pass, layers, device)};
}

int64_t gradient_bytes(const PlannedGradients& planned, int steps) {
  return gradient_workspace_bytes(planned.shape, planned.rows * steps);
}

nb::dict describe_schedule(const PlannedGradients& planned, int steps) {
  const GradientSchedule schedule =
      schedule_gradients(planned.plan, {planned.rows, steps, true, planned.step_cycles});
  nb::dict described;
  described["queued"] = planned.plan.queued, described["overlaps"] = schedule.overlaps();
  described["early_rounds"] = schedule.early_rounds, described["splits"] = schedule.splits;
  described["chunk_steps"] = schedule.chunk_steps, described["panel_steps"] = schedule.panel_steps;
  return described;
}

}  // namespace

void bind_planner(nb::module_& module) {
  module.def("rnn_padded_units", padded_units);
  module.def("rnn_workspace_terms", workspace_pairs);
  module.def("rnn_fused_workspace_bytes", fused_bytes);
  module.def("rnn_overlaps_inputs", overlaps_inputs);
  module.attr("rnn_least_overlapped_gates") = kTileColumns;
  module.attr("rnn_counter_bytes") = kCounterBytes;
  nb::class_<PlannedGradients>(module, "PlannedGradients")
      .def("least_positions", least_positions)
      .def("workspace_bytes", gradient_bytes)
      .def("schedule", describe_schedule);
  module.def("rnn_gradients", gradients, "instances"_a, "rows"_a, "directions"_a, "inputs"_a,
             "units"_a, "gates"_a, "has_extra"_a = false, "has_lengths"_a = false, "scope"_a = "");
  module.def("rnn_plan", describe_plan, "card"_a, "cell"_a, "format"_a, "backward"_a, "rows"_a,
             "units"_a, "scope"_a = "", "tiles"_a = 0, "units_per_thread"_a = 0, "stack"_a = 0,
             "splits"_a = 0, "sharers"_a = 0);
}

}  // namespace seqops::rnn

#include "rnn/weight_gradient.h"

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

void multiply_and_sum(const Problem& p, const WeightGradients& wanted, const GradientShape& shape,
                      const GradientPlan& plan, const GradientSchedule& schedule, Stream& stream) {
  const auto map = [&](const void* array, int columns) {
    return stream.tensor_map(array, p.format, {p.instances, schedule.rows, schedule.steps, columns},
                             schedule.panel_rows(), schedule.panel_steps);
  };
  const int width = p.directions * p.units;
  float* partial_sums = reinterpret_cast<float*>(wanted.workspace + kProgressBytes);
  const char *header = "rnn/kernels/weight_gradient.cuh", *element = element_name(p.format);
  const auto [left, right] = plan.tile;
  const Grid grid{.blocks = plan.tiles * plan.splits,
                  .threads = gradient_threads(left),
                  .shared_bytes = plan.tile.shared_bytes(),
                  .starts_early = schedule.early_splits > 0};
  stream.launch({header, instantiation("rnn::multiply_gradients", element, left, right)}, grid,
                GradientArguments{map(wanted.x, wanted.inputs), map(p.h_prev, width),
                                  map(p.gates_out, width * p.gates), map(p.extra_out, width), shape,
                                  schedule, p.progress, p.reverse, partial_sums});
  const SummingArguments summing{shape, plan.splits, partial_sums, wanted.d_w_ih, wanted.d_w_hh};
  stream.launch(
      {header, instantiation("rnn::sum_gradients", wanted.in_float32 ? "float" : element)},
      {int64_t(shape.layers()) * summing.layer_blocks(), kSummingThreads}, summing);
}

// A backward pass, and the gradients that go with it.
struct Choice {
  Overrides overrides;
  const Plan* pass;  // null if nothing can run beside it
  GradientPlan gradients;
};

Choice choice_with(const Overrides& overrides, const Problem& p, const GradientShape& shape,
                   const Device& device) {
  // With lengths, the rows of a step are at different times.
  const Plan* pass = p.lengths ? nullptr : only_plan(p, device, overrides);
  return {
      overrides, pass,
      pass ? plan_gradients(shape, device, *pass) : plan_gradients(shape, device.multiprocessors)};
}

// The fused kernel needs fewer multiprocessors, which may be worth a slower pass.
Choice choose(Overrides overrides, const Problem& p, const GradientShape& shape,
              const Device& device) {
  const Choice usual = choice_with(overrides, p, shape, device);
  if (!usual.pass || !overrides.scope.empty() ||
      fused_plans(p, device, p.workspace_bytes, overrides).empty())
    return usual;
  overrides.scope = kScopeNames[int(Scope::kFused)];
  const Choice fused = choice_with(overrides, p, shape, device);
  const auto cycles = [&](const Choice& each) {
    return cycles_with_gradients(*each.pass, each.gradients, p.rows);
  };
  return fused.pass && cycles(fused) < cycles(usual) ? fused : usual;
}

void run_both(const Cell& cell, Problem p, const WeightGradients& wanted, const Overrides& given,
              Stream& stream) {
  const Device& device = stream.device();
  if (!device.architecture().has_wgmma()) throw std::runtime_error(kLoweredForHopper);
  const bool has_extra = p.extra_out != nullptr;
  const GradientShape shape{p.instances, p.directions, wanted.inputs, p.units, p.gates, has_extra};
  const auto [overrides, pass, plan] = choose(given, p, shape, device);
  const int64_t bytes = kProgressBytes + plan.splits * shape.split_floats() * sizeof(float);
  if (wanted.d_w_hh && bytes > wanted.workspace_bytes)
    throw std::runtime_error("the workspace for the weights' gradients is too small");
  stream.require_aligned(kVectorBytes, {wanted.workspace});

  const float pass_cycles = pass ? estimate_step_cycles(*pass, p, device) * p.steps : 0;
  const GradientSchedule schedule = schedule_gradients(plan, p.rows, p.steps, pass_cycles);
  // Even with a single chunk, so that the pass has one kernel for every length.
  if (plan.early_splits > 0) {
    p.progress = {reinterpret_cast<uint32_t*>(wanted.workspace), schedule.chunk_steps,
                  p.layers() * pass->groups_per_layer * pass->blocks * announcing_warps(*pass)};
  }
  if (schedule.early_splits > 0) stream.fill(wanted.workspace, 0, kProgressBytes);
  run_layers(cell, p, overrides, stream);
  multiply_and_sum(p, wanted, shape, plan, schedule, stream);
}

}  // namespace

void run_with_weight_gradients(const Cell& cell, const Problem& p, const WeightGradients& wanted,
                               const Overrides& overrides, Stream& stream) {
  stream.by_length(
      wanted.d_w_hh != nullptr, [&] { run_both(cell, p, wanted, overrides, stream); },
      [&] { run_layers(cell, p, overrides, stream); });
}

}  // namespace seqops::rnn

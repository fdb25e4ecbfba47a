#include "rnn/weight_gradient.h"

#include <tuple>

#include "host/memo.h"
#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

void multiply_and_sum(const Problem& p, const GradientFactors& factors,
                      const WeightGradients& wanted, const GradientPlan& plan,
                      const GradientSchedule& schedule, const Progress& progress, Stream& stream) {
  const GradientShape& shape = factors.shape;
  const auto map = [&](const void* array, int columns) {
    return stream.tensor_map(array, p.format, {p.instances, schedule.rows, schedule.steps, columns},
                             {.rows = schedule.panel_rows(),
                              .parts = schedule.panel_steps,
                              .parts_first = factors.time_major});
  };
  const int width = shape.directions * shape.units;
  float* partial_sums = reinterpret_cast<float*>(wanted.workspace + plan.counters_bytes());
  const auto [left, right] = plan.tile;
  const char* name = plan.queued ? "rnn::multiply_queued_gradients" : "rnn::multiply_gradients";
  const char* element = element_name(p.format);
  const int jobs = grid_size(plan.tiles * schedule.splits);
  const Grid grid{.blocks = plan.queued ? std::min(jobs, plan.blocks) : jobs,
                  .threads = gradient_threads(left),
                  .shared_bytes = plan.tile.shared_bytes(),
                  .starts_early = schedule.overlaps()};
  stream.launch({"rnn/kernels/weight_gradient.cuh", instantiation(name, element, left, right)},
                grid,
                GradientArguments{map(factors.x, shape.inputs),
                                  map(factors.h_prev, width),
                                  map(factors.d_gates, width * shape.gates),
                                  map(factors.d_extra, width),
                                  shape,
                                  schedule,
                                  progress,
                                  {factors.ascends[0], factors.ascends[1]},
                                  reinterpret_cast<uint32_t*>(wanted.workspace + plan.kQueueStart),
                                  partial_sums});
  const SummingArguments summing{shape, schedule.copies(), partial_sums, wanted.d_w_ih,
                                 wanted.d_w_hh};
  const int thread_rows = plan.tiles >= 16 ? 4 : 1;  // many tiles leave room for only a few splits
  const char* result = wanted.in_float32 ? "float" : element;
  stream.launch(
      {"rnn/kernels/sum_gradients.cuh", instantiation("rnn::sum_gradients", result, thread_rows)},
      {int64_t(shape.layers()) * summing.layer_blocks(thread_rows), kSummingThreads}, summing);
}

void launch_both(const BackwardPass& pass, const Problem& p, const GradientFactors& factors,
                 const WeightGradients& wanted, Stream& stream) {
  const GradientShape& shape = factors.shape;
  const GradientPlan plan = plan_gradients(shape, stream.device(), pass.plan);
  const GradientSchedule schedule = schedule_gradients(
      plan, {p.rows, p.steps, !factors.time_major || p.instances == 1, pass.step_cycles});
  const int64_t bytes =
      plan.counters_bytes() + schedule.copies() * shape.split_floats() * sizeof(float);
  if (wanted.d_w_hh && bytes > wanted.workspace_bytes)
    throw std::runtime_error("the workspace for the weights' gradients is too small");
  stream.require_aligned(kVectorBytes, {wanted.workspace});

  // Even with a single chunk, so that the pass has one kernel for every length.
  Progress progress{};
  if (plan.early_blocks > 0) {
    progress = {reinterpret_cast<uint32_t*>(wanted.workspace), schedule.chunk_steps,
                int(pass.plan->all_blocks(p)) * announcing_warps(*pass.plan)};
  }
  if (plan.queued || schedule.overlaps()) stream.fill(wanted.workspace, 0, plan.counters_bytes());
  pass.launch(progress);
  multiply_and_sum(p, factors, wanted, plan, schedule, progress, stream);
}

// The fused kernel needs fewer multiprocessors, which may be worth a slower pass.
Overrides for_overlap(const Overrides& given, const Problem& p, const GradientShape& shape,
                      const Device& device) {
  if (!given.scope.empty() || fused_plans(p, device, p.workspace_bytes, given).empty())
    return given;
  Overrides fused = given;
  fused.scope = kScopeNames[int(Scope::kFused)];
  const Plan *usual_pass = only_plan(p, device, given), *fused_pass = only_plan(p, device, fused);
  const auto cycles = [&](const Plan& pass) {
    return cycles_with_gradients(pass, plan_gradients(shape, device, &pass), p.rows);
  };
  return usual_pass && fused_pass && cycles(*fused_pass) < cycles(*usual_pass) ? fused : given;
}

}  // namespace

void launch_beside(const BackwardPass& pass, const Problem& layers, const GradientFactors& factors,
                   const WeightGradients& wanted, Stream& stream) {
  if (!stream.device().architecture().has_wgmma()) throw std::runtime_error(kLoweredForHopper);
  stream.by_length(
      wanted.d_w_hh != nullptr, [&] { launch_both(pass, layers, factors, wanted, stream); },
      [&] { pass.launch({}); });
}

void run_with_weight_gradients(const Cell& cell, const Problem& p, const void* x, int inputs,
                               const WeightGradients& wanted, const Overrides& given,
                               Stream& stream) {
  if (p.instances == 0 || p.rows == 0) return;
  const Device& device = stream.device();
  const bool has_extra = p.extra_out != nullptr;
  const GradientShape shape{p.instances, p.directions, inputs, p.units, p.gates, has_extra};
  const Shape& layers = p;
  static auto& known = *new Memo<std::tuple<Shape, int, int64_t, Device, Overrides>, Overrides>;
  // With lengths, the rows of a step are at different times, and nothing runs beside the pass.
  const Overrides& overrides =
      p.lengths ? given
                : known.get(std::tie(layers, inputs, p.workspace_bytes, device, given),
                            [&] { return for_overlap(given, p, shape, device); });
  const Plan* plan = p.lengths ? nullptr : only_plan(p, device, overrides);
  const auto launch = [&](const Progress& progress) {
    Problem announcing = p;
    announcing.progress = progress;
    run_layers(cell, announcing, progress.counters ? overrides : given, stream);
  };
  launch_beside({plan, plan ? estimate_step_cycles(*plan, p, device) : 0, launch}, p,
                {shape, x, p.h_prev, p.gates_out, p.extra_out, {p.reverse, true}}, wanted, stream);
}

}  // namespace seqops::rnn

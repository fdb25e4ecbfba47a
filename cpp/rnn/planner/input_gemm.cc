#include "rnn/planner/input_gemm.h"

#include <cmath>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

// In cycles: a job's stage, its results, and the launches with their counters.
constexpr float kStageCycles = 1100, kResultCycles = 1500, kLaunchCycles = 14000;
// A longer panel than this share of the sequence would make the pass wait for its first chunk.
constexpr int kLeastPanels = 16;

// The idle multiprocessors count on only this share of the pass's estimate. Were it too high, the
// pass would wait for them, and the fewer they are, the less they can gain to make up for that.
float caution(float idle_share) { return std::min(0.7f + idle_share, 0.95f); }

// With the panels that need the fewest jobs.
InputSchedule schedule_for(const Shape& layers, int inputs, int steps) {
  InputSchedule best{layers.rows, steps, layers.directions, inputs, layers.units * layers.gates, 1};
  for (InputSchedule other = best;
       other.panel_steps <= std::min(kTilePositions, steps / kLeastPanels);
       other.panel_steps *= 2) {
    if (other.jobs() < best.jobs()) best = other;
  }
  best.chunk_panels = ceil_div(best.panels(), kMostInputChunks);
  return best;
}

// How many multiprocessors the GEMM can have beside the pass.
int blocks_beside(const Plan* pass, const Shape& layers, const Device& device) {
  // A grid's cooperative launch would not start before the GEMM has ended.
  if (!pass || (pass->scope != Scope::kBlock && pass->scope != Scope::kCluster)) return 0;
  if (int64_t(pass->groups_per_layer) * layers.layers() > pass->groups_at_once) return 0;
  return std::max<int64_t>(device.multiprocessors - pass->all_blocks(layers), 0);
}

}  // namespace

InputPlan plan_inputs(const Shape& layers, int inputs, int steps, const Plan* pass,
                      const Device& device) {
  InputPlan plan{schedule_for(layers, inputs, steps)};
  const InputSchedule& all = plan.schedule;
  const float job_cycles = all.stages() * kStageCycles + kResultCycles;
  plan.idle_blocks = blocks_beside(pass, layers, device);
  const float step_cycles = plan.idle_blocks ? estimate_step_cycles(*pass, layers, device) : 0;
  const float pass_cycles =
      caution(float(plan.idle_blocks) / device.multiprocessors) * steps * step_cycles;
  // All multiprocessors work until the pass starts. By then its first chunk should be on the way,
  // and the idle ones able to keep ahead of it.
  const float early_jobs = std::max<float>(all.jobs() - plan.idle_blocks * pass_cycles / job_cycles,
                                           all.chunk_panels * all.panel_jobs() / 2);
  const int64_t waves = std::max<int64_t>(std::ceil(early_jobs / device.multiprocessors), 1);
  plan.head_jobs =
      std::min<int64_t>(waves * (device.multiprocessors - plan.idle_blocks), all.jobs());
  plan.head_cycles = waves * job_cycles;
  return plan;
}

bool overlap_pays(const Shape& layers, int inputs, int steps, const Plan& pass,
                  const Device& device) {
  Shape with_x = layers;
  with_x.inputs = inputs;
  const InputPlan plan = plan_inputs(layers, inputs, steps, &pass, device);
  return plan.idle_blocks > 0 &&
         kLaunchCycles + plan.head_cycles < 0.8f * estimate_input_gemm_cycles(with_x, steps);
}

}  // namespace seqops::rnn

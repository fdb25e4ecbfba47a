// Plans the input's GEMM, and its overlap with the forward pass.
#pragma once

#include "rnn/kernels/input_gemm_plan.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

// The workspace starts with a counter for each chunk of steps.
constexpr int kMostInputChunks = kCounterBytes / sizeof(uint32_t);

struct InputPlan {
  InputSchedule schedule;
  // The first jobs run before the pass, on the multiprocessors that it will take. The others run on
  // those that it leaves idle.
  int head_jobs, idle_blocks;
  float head_cycles;
};

// For one instance, whose x has `inputs` columns. `pass` is the plan of the forward pass, or null.
InputPlan plan_inputs(const Shape& layers, int inputs, int steps, const Plan* pass,
                      const Device& device);

// Whether that is faster than XLA's product before the pass.
bool overlap_pays(const Shape& layers, int inputs, int steps, const Plan& pass,
                  const Device& device);

}  // namespace seqops::rnn

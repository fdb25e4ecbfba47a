// Plans the kernel for the weights' gradients, and its overlap with the backward pass.
#pragma once

#include "rnn/kernels/weight_gradient_plan.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

// The workspace starts with a counter for each chunk of the backward pass.
constexpr int kProgressBytes = kCounterBytes;

// None of this depends on the length, so that the same kernels serve every length.
struct GradientPlan {
  GradientTile tile;
  int64_t tiles;  // of one split
  int splits, early_splits;
};

GradientPlan plan_gradients(const GradientShape& shape, int multiprocessors);

// The same beside `pass`, which is a backward pass without lengths.
GradientPlan plan_gradients(const GradientShape& shape, const Device& device, const Plan& pass);

// For one instance, on any card.
int64_t gradient_workspace_bytes(const GradientShape& shape);

// Of a pass's planned steps, and then of what its gradients have left to do.
float cycles_with_gradients(const Plan& pass, const GradientPlan& plan, int rows);

// `pass_cycles` is how long the steps of the backward pass take.
GradientSchedule schedule_gradients(const GradientPlan& plan, int rows, int steps,
                                    float pass_cycles);

}  // namespace seqops::rnn

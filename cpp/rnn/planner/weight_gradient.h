// Plans the kernel for the weights' gradients, and its overlap with the backward pass.
#pragma once

#include "rnn/kernels/weight_gradient_plan.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

// None of this depends on the length, so that the same kernels serve every length.
struct GradientPlan {
  GradientTile tile;
  int64_t tiles;  // of one split
  int blocks;     // that run at once
  bool queued;
  int early_blocks;  // that run beside the backward pass

  // The workspace starts with a counter for each chunk of the backward pass, and then the queue's.
  static constexpr int kQueueStart = kCounterBytes;
  int64_t counters_bytes() const {
    return kQueueStart + queued * round_up((1 + tiles) * 4, kCounterBytes);
  }
};

// `pass` is the plan of the backward pass, or null if nothing can run beside that.
GradientPlan plan_gradients(const GradientShape& shape, const Device& device, const Plan* pass);

// For one instance of that many rows times steps, on any card.
int64_t gradient_workspace_bytes(const GradientShape& shape, int positions);

// What lowering knows of a 16-bit layer.
struct PlannedGradients {
  GradientShape shape;
  GradientPlan plan;
  int rows;
  float step_cycles;  // of the backward pass
  bool is_generated;  // the cell comes from so.scan
};

// From how many rows times steps the kernel beats XLA's products, or 0 if it never does.
int64_t least_positions(const PlannedGradients& planned);

// Of a pass's planned steps, and then of what its gradients have left to do.
float cycles_with_gradients(const Plan& pass, const GradientPlan& plan, int rows);

// The sequences that the backward pass goes through, and how long it takes for a step.
struct GradientExtent {
  int rows, steps;
  bool is_dense;  // an instance's rows and steps lie together, and so can count as one long row
  float step_cycles;
};

GradientSchedule schedule_gradients(const GradientPlan& plan, const GradientExtent& extent);

}  // namespace seqops::rnn

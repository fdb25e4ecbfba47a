// Launches a backward pass together with the kernels for its weights' gradients: see
// kernels/weight_gradient_plan.h.
#pragma once

#include <functional>

#include "rnn/launchers.h"
#include "rnn/planner/weight_gradient.h"

namespace seqops::rnn {

struct WeightGradients {
  bool in_float32;  // or else in the data's dtype
  // For a short sequence these are null, and XLA makes the gradients.
  void *d_w_ih, *d_w_hh;
  char* workspace;
  int64_t workspace_bytes;
};

// The GEMM's arrays, each [G, B, T, columns of all directions].
struct GradientFactors {
  GradientShape shape;
  const void *x, *h_prev, *d_gates, *d_extra;
  bool ascends[2];  // as in GradientArguments
  bool time_major;  // T comes first in memory
};

struct BackwardPass {
  const Plan* plan;  // null if nothing can run beside it
  float step_cycles;
  std::function<void(const Progress&)> launch;
};

// For any cell. Of `layers`, this reads only the sizes and the format.
void launch_beside(const BackwardPass& pass, const Problem& layers, const GradientFactors& factors,
                   const WeightGradients& wanted, Stream& stream);

// For a built-in cell. Without `x`, which has `inputs` columns, w_ih's is left out.
void run_with_weight_gradients(const Cell& cell, const Problem& problem, const void* x, int inputs,
                               const WeightGradients& wanted, const Overrides& overrides,
                               Stream& stream);

}  // namespace seqops::rnn

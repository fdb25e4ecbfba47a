// Launches a backward pass together with the kernels for its weights' gradients: see
// kernels/weight_gradient_plan.h.
#pragma once

#include "rnn/launchers.h"
#include "rnn/planner/weight_gradient.h"

namespace seqops::rnn {

struct WeightGradients {
  int inputs;  // 0 leaves out w_ih's
  const void* x;
  bool in_float32;  // or else in the data's dtype
  // For a short sequence these are null, and XLA makes the gradients.
  void *d_w_ih, *d_w_hh;
  char* workspace;
  int64_t workspace_bytes;
};

void run_with_weight_gradients(const Cell& cell, const Problem& problem,
                               const WeightGradients& wanted, const Overrides& overrides,
                               Stream& stream);

}  // namespace seqops::rnn

// Launches a forward pass together with the GEMM for its input: see kernels/input_gemm_plan.h.
#pragma once

#include "rnn/launchers.h"
#include "rnn/planner/input_gemm.h"

namespace seqops::rnn {

// For a short sequence the pointers are null, as XLA has already made the gates' input side.
struct InputFactors {
  const void *x, *w_ih;  // [B, T, I] and [I, D*H*n]
  void* gates;           // which the pass then reads
  int inputs;
};

// For one instance in 16 bits, with no row that runs backwards from a length of its own. The first
// kCounterBytes of the problem's workspace go to the GEMM.
void run_with_input_gemm(const Cell& cell, Problem problem, const InputFactors& factors,
                         const Overrides& overrides, Stream& stream);

}  // namespace seqops::rnn

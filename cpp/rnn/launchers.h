// The entry points of the recurrent kernels.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

// The limits of the current device.
const Device& current_device();

void run_persistent(const Problem& problem, const Plan& plan, cudaStream_t stream);
void run_streamed(const Problem& problem, const Device& device, cudaStream_t stream);

}  // namespace seqops::rnn

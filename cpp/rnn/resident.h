// The resident kernels of each number format. Each format has its own file, to compile in parallel.
#pragma once

#include "rnn/plan.h"

namespace seqops::rnn {

struct ResidentArguments {
  Problem problem;
  Plan plan;
  int first_team;  // of this launch
};

struct ResidentKernels {
  void (*pack_weights)(ResidentArguments);
  void (*recurrence)(ResidentArguments);
};

template <class Math>
ResidentKernels resident_kernels(bool backward, Home home);

}  // namespace seqops::rnn

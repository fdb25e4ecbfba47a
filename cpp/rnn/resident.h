// The resident kernels. Each number format has its own file, to compile in parallel. The kernels
// for clusters have one too, as their PTX must be newer than that of the others.
#pragma once

#include "rnn/plan.h"

namespace seqops::rnn {

struct ResidentArguments {
  Problem problem;
  Plan plan;
  int first_team;  // of this launch
};

using ResidentKernel = void (*)(ResidentArguments);

template <class Math, Home kHome>
ResidentKernel resident_kernel(bool backward);

}  // namespace seqops::rnn

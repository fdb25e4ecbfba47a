// The persistent kernels. Each number format has its own file, to compile in parallel. The kernels
// for clusters have one too, as their PTX must be newer than that of the others.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

struct PersistentArguments {
  Problem problem;
  Plan plan;
  int first_group;  // of this launch
};

using PersistentKernel = void (*)(PersistentArguments);

template <class Math, Scope kScope>
PersistentKernel persistent_kernel(bool backward);

}  // namespace seqops::rnn

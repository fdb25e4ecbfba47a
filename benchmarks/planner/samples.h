// The times of plans, and the costs that explain them.
#pragma once

#include "rnn/planner/estimate.h"

namespace seqops::rnn {

struct Sample {
  Shape shape;
  Device device;
  Plan plan;
  float cycles;
};

// Times the likely plans for random shapes. Those of one shape follow each other.
std::vector<Sample> time_plans(int shapes);

// Least squares on the logarithms of the times, from the present costs on.
Costs fit_costs(const std::vector<Sample>& samples);

// Writes to stderr how much slower than a shape's fastest sample the chosen one is.
void report_regret(const char* title, const std::vector<Sample>& samples, const Costs& costs);

}  // namespace seqops::rnn

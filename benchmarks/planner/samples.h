// The times of plans, and the costs that explain them.
#pragma once

#include "rnn/planner/estimate.h"

namespace seqops::rnn {

struct Sample {
  Shape shape;
  int steps;
  Device device;
  Plan plan;
  float cycles;
};

// The likely plans for the random shape `seed`, each at two lengths and not yet timed. Those of one
// length follow each other.
std::vector<Sample> draw_samples(int seed, const Device& device);

// Compiles the samples' kernels into the cache, on all cores. It needs no GPU.
void compile_ahead(const std::vector<Sample>& samples);

float time_cycles(const Sample& sample);

// Least squares on the logarithms of the times, from the present costs on.
Costs fit_costs(const std::vector<Sample>& samples);

// Writes to stderr how much slower than a shape's fastest sample the chosen one is.
void report_regret(const char* title, const std::vector<Sample>& samples, const Costs& costs);

}  // namespace seqops::rnn

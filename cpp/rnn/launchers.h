// Launches the recurrent kernels.
#pragma once

#include "host/stream.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

struct Cell {
  std::string type;  // a struct with the interface of those in kernels/cells.cuh
  CellCounts counts;
};

// "lstm", "gru" or "rnn".
Cell cell_named(std::string_view name, Format format, bool relu = false, bool clips = false);

// Plans the problem and runs it.
void run_layers(const Cell& cell, const Problem& problem, const Overrides& overrides,
                Stream& stream);

void run_plan(const Cell& cell, const Problem& problem, const Plan& plan, Stream& stream);

}  // namespace seqops::rnn

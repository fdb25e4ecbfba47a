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

// The parts of a persistent launch, which generated cells use too.

// The struct `Config`, which tells the kernel all that it is compiled for.
std::string persistent_config(const std::string& cell, const Problem& problem,
                              const KernelPlan& plan, const std::string& more);

void pack_weights_for(const Problem& problem, const Plan& plan, Stream& stream);

// The part of a problem that is `count` instances from `first` on, with the whole workspace.
Problem some_instances(Problem problem, int first, int count);

// Calls `launch(grid, arguments)`. A cooperative launch must fit at once, so a grid runs in waves.
template <class Launch>
void in_waves(const Problem& p, const Plan& plan, Stream& stream, Launch launch) {
  Grid grid{.threads = block_threads(stream.device().architecture()),
            .shared_bytes = plan.shared_bytes,
            .cooperative = plan.scope == Scope::kGrid,
            .cluster = plan.scope == Scope::kCluster ? plan.blocks : 1};
  const int groups = grid_size(int64_t(plan.groups_per_layer) * p.layers());
  const int wave = grid.cooperative ? plan.groups_at_once : groups;
  char* mailboxes = p.workspace + plan.weight_bytes;
  for (int first = 0; first < groups; first += wave) {
    stream.fill(mailboxes, 0, plan.workspace_bytes - plan.weight_bytes);
    grid.blocks = int64_t(std::min(wave, groups - first)) * plan.blocks;
    launch(grid, PersistentArguments{p, mailboxes, plan.groups_per_layer, first});
  }
}

}  // namespace seqops::rnn

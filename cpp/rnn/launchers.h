// Launches the recurrent kernels.
#pragma once

#include <functional>

#include "host/stream.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

struct Cell {
  std::string type;  // a struct with the interface of those in kernels/cells.cuh
  CellCounts counts;
};

// "lstm", "gru" or "rnn".
Cell cell_named(std::string_view name, Format format, bool relu = false, bool clips = false);

// The cell that runs two stacked layers as one: see kernels/pair.cuh.
Cell pair_of(const Cell& cell, Format format);

// Plans the problem and runs it.
void run_layers(const Cell& cell, const Problem& problem, const Overrides& overrides,
                Stream& stream);

// The plan that `run_layers` will use, or null if the instances must take turns.
const Plan* only_plan(const Problem& problem, const Device& device, const Overrides& overrides);

void run_plan(const Cell& cell, const Problem& problem, const Plan& plan, Stream& stream);

// For a persistent or compact plan. `before` may launch other kernels just ahead of each wave, and
// change its grid.
void run_persistent(const Cell& cell, const Problem& problem, const Plan& plan, Stream& stream,
                    const std::function<void(Grid&)>& before = {});

// The parts of a launch, which generated cells use too.

// The struct `Config`, which tells the kernel all that it is compiled for.
std::string config_for(const std::string& cell, const Problem& problem, const Plan& plan,
                       const std::string& more);

void pack_weights_for(const Problem& problem, const Plan& plan, Stream& stream);

// The part of a problem that is `count` instances from `first` on, with the whole workspace.
Problem some_instances(Problem problem, int first, int count);

// Calls `launch(grid, arguments)`. A cooperative launch must fit at once, so a grid runs in waves.
// The compact kernel's blocks take the waves in turn themselves.
template <class Launch>
void in_waves(const Problem& p, const Plan& plan, Stream& stream, Launch launch) {
  const int groups = grid_size(int64_t(plan.groups_per_layer) * p.layers());
  if (plan.scope == Scope::kCompact) {
    return launch(Grid{std::min(groups, plan.groups_at_once), plan.tile_threads, plan.shared_bytes},
                  PersistentArguments{p, nullptr, plan.groups_per_layer});
  }
  Grid grid{.threads = block_threads(stream.device().architecture()),
            .shared_bytes = plan.shared_bytes,
            .cooperative = plan.scope == Scope::kGrid,
            .cluster = plan.scope == Scope::kCluster ? plan.blocks : 1};
  const int wave = grid.cooperative ? plan.groups_at_once : groups;
  char* mailboxes = p.workspace + plan.weight_bytes;
  for (int first = 0; first < groups; first += wave) {
    stream.fill(mailboxes, 0, plan.workspace_bytes - plan.weight_bytes);
    grid.blocks = int64_t(std::min(wave, groups - first)) * plan.blocks;
    launch(grid, PersistentArguments{p, mailboxes, plan.groups_per_layer, first});
  }
}

// The same for the wide kernel, whose waves are of whole layers.
template <class Launch>
void in_wide_waves(const Problem& p, const Plan& plan, Stream& stream, Launch launch) {
  const WidePlan& wide = plan.wide;
  stream.require_aligned(4 * element_bytes(p.format), {p.weights});
  stream.require_aligned(kVectorBytes, {p.workspace});
  const int k_bytes = p.units * (p.backward ? p.gates : 1) * element_bytes(p.format);
  const bool pads_k = k_bytes < wide.splits * wide.stages * kLineBytes;
  for (int first = 0; first < p.layers(); first += plan.groups_at_once) {
    const int layers = std::min(plan.groups_at_once, p.layers() - first);
    // The counters start at zero, and so does the padding of K.
    stream.fill(p.workspace, 0, layers * (wide.counters_bytes() + pads_k * 2 * wide.copy_bytes()));
    launch(Grid{layers * wide.blocks(), wide.threads(), plan.shared_bytes, true, wide.cluster()},
           WideArguments{p, first, layers});
  }
}

}  // namespace seqops::rnn

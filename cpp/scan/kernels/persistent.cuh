// The persistent and compact kernels for a generated cell. Only the cells differ from those of a
// built-in one.
#pragma once

#include "rnn/kernels/compact.cuh"
#include "rnn/kernels/persistent.cuh"
#include "scan/kernels/cell_warps.cuh"

namespace seqops::scan {

template <class Config>
__global__ __launch_bounds__(rnn::block_threads(kArchitecture), 1) void persistent_scan(
    const __grid_constant__ PersistentArguments arguments) {
  using Group = rnn::BlockGroup<Config>;
  using Cell = typename Config::Cell;
  constexpr int kProducts = products_before<Cell>(Cell::kExchanges);
  rnn::Problem problem = arguments.layers.problem;
  problem.directions = Config::kDirections;
  if (!Config::kAnnounces) problem.progress = {};
  const Group group(problem, arguments.layers);
  if (Config::kAnnounces) ptx::launch_dependents();
  if constexpr (kProducts < Cell::kExchanges) Totals<Group>::set_up();
  rnn::take_roles<(kProducts > 0)>(
      group, [&] { return kProducts * arguments.arrays.steps; },
      [&]<class Sender, class Receiver>(const rnn::ThreadCoords<Group>& coords, int) {
        CellWarp<Sender, Receiver, Group>(group, coords, arguments).run();
      });
}

template <class Config>
__global__
__launch_bounds__(Config::kPlan.tile_threads, Config::kPlan.resident_blocks) void compact_scan(
    const __grid_constant__ PersistentArguments arguments) {
  using Group = rnn::CompactGroup<Config>;
  rnn::Problem problem = arguments.layers.problem;
  problem.directions = Config::kDirections;
  rnn::run_tiles<Config>(problem, arguments.layers,
                         [&]<class Sender, class Receiver>(const Group& group,
                                                           const rnn::ThreadCoords<Group>& coords) {
                           CellWarp<Sender, Receiver, Group>(group, coords, arguments).run();
                         });
}

}  // namespace seqops::scan

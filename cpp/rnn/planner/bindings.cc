// Gives Python the planner: lowering needs the workspace's size, and tests inspect plans.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include "rnn/planner/plan.h"

namespace nb = nanobind;

namespace seqops::rnn {
namespace {

nb::list workspace_pairs(int gates, int units, int directions, int element_bytes, bool backward) {
  nb::list pairs;
  for (const auto term : workspace_terms(gates, units, directions, element_bytes, backward))
    pairs.append(nb::make_tuple(term.bytes, term.most_rows));
  return pairs;
}

nb::dict describe_plan(std::string_view cell, int format, bool backward, std::array<int, 5> sizes,
                       int multiprocessors, int shared_bytes, int cell_threads,
                       std::array<int, kMaxCluster + 1> clusters, std::string_view scope,
                       int units_per_thread, int holding) {
  const auto [instances, rows, steps, directions, units] = sizes;
  const Shape shape{cell_named(cell), Format(format), backward, instances, rows, steps,
                    directions,       units};
  const Overrides overrides{std::string(scope), units_per_thread, holding};
  const Plan plan = choose_plan(shape, {multiprocessors, shared_bytes, cell_threads, clusters},
                                full_workspace_bytes(shape), overrides);
  nb::dict described;
  described["scope"] = kScopeNames[int(plan.scope)];
  described["blocks"] = plan.blocks, described["units"] = plan.units;
  described["tiles"] = plan.tiles, described["rows"] = plan.rows;
  described["groups_per_layer"] = plan.groups_per_layer;
  described["groups_at_once"] = plan.groups_at_once;
  described["shared_bytes"] = plan.shared_bytes;
  return described;
}

}  // namespace

void bind_planner(nb::module_& module) {
  module.attr("rnn_holdings") = kHoldingCount;
  module.def("rnn_workspace_terms", workspace_pairs);
  module.def("rnn_plan", describe_plan, nb::arg("cell"), nb::arg("format"), nb::arg("backward"),
             nb::arg("sizes"), nb::arg("multiprocessors"), nb::arg("shared_bytes"),
             nb::arg("cell_threads"), nb::arg("clusters"), nb::arg("scope") = "",
             nb::arg("units_per_thread") = 0, nb::arg("holding") = 0,
             "The plan for sizes (G, B, T, D, H) on a device with these limits.");
}

}  // namespace seqops::rnn

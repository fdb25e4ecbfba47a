#include "scan/planner.h"

#include "rnn/planner/estimate.h"
#include "scan/kernels/arguments.h"

namespace seqops::scan {
namespace {

using rnn::Scope;

// A round of totals, in cycles: shuffles, the scope's latency, and reading the packets. These
// follow the latencies that were fitted for products, and were not fitted themselves.
float totals_cycles(const Plan& plan, const TotalsPlan& totals, int element_bytes) {
  constexpr float kLatency[] = {150, 450, 1100}, kFourPackets[] = {40, 40, 500};
  const int lanes = plan.run_bytes / element_bytes / plan.units_per_thread;
  return kLatency[int(plan.scope)] +
         kFourPackets[int(plan.scope)] * ((totals.packets - 1) / (4 * lanes));
}

// What a step loses where a cell's values do not fit its registers, and go through local memory.
float spill_cycles(const Plan& plan, const CellNeeds& needs, Architecture architecture) {
  constexpr int kForAddresses = 40, kCyclesEach = 8;
  const int available = architecture.has_setmaxnreg() ? rnn::RegisterSplit(plan).cell : 168;
  return kCyclesEach *
         std::max(plan.units_per_thread * needs.registers + kForAddresses - available, 0);
}

}  // namespace

std::optional<Plan> choose_plan(const rnn::Shape& shape, const CellNeeds& needs,
                                const Device& device, int64_t workspace_bytes,
                                const rnn::Overrides& overrides) {
  std::optional<Plan> best;
  for (const rnn::Plan& layer : rnn::persistent_plans(shape, device, workspace_bytes, overrides)) {
    Plan plan{layer, round_up(layer.shared_bytes, kVectorBytes), layer.workspace_bytes};
    if (!needs.allows(plan.units_per_thread, shape.units)) continue;
    const int64_t groups = int64_t(plan.groups_per_layer) * shape.layers();
    float per_step = spill_cycles(plan, needs, device.architecture());
    if (needs.totals) {
      const int size = element_bytes(shape.format);
      const TotalsPlan totals(plan, size);
      const int bytes = 2 * plan.tiles * totals.bytes;
      if (plan.scope == Scope::kGrid) {
        plan.workspace_bytes += std::min<int64_t>(groups, plan.groups_at_once) * bytes;
      } else {
        plan.shared_bytes = plan.totals_start + kTotalsBarrierBytes + bytes;
      }
      if (plan.tiles > kMostTilesWithTotals || plan.shared_bytes > device.shared_bytes ||
          plan.workspace_bytes > workspace_bytes)
        continue;
      per_step += needs.totals * totals_cycles(plan, totals, size);
    }
    plan.cycles = rnn::estimate_cycles(plan, shape, device, rnn::kPlannedSteps * needs.products) +
                  per_step * rnn::kPlannedSteps * ceil_div(groups, plan.groups_at_once);
    if (!best || plan.cycles < best->cycles) best = plan;
  }
  return best;
}

}  // namespace seqops::scan

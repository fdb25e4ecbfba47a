#include "scan/planner.h"

#include "rnn/planner/estimate.h"
#include "scan/kernels/arguments.h"

namespace seqops::scan {
namespace {

using rnn::Scope;

// The wide kernel unrolls a thread's visits to its rows.
constexpr int kMostWideVisits = 4;

// A round of totals, in cycles: shuffles, the scope's latency, and reading the packets. These
// follow the latencies that were fitted for products, and were not fitted themselves.
float totals_cycles(const Plan& plan, const TotalsPlan& totals, int element_bytes) {
  constexpr float kLatency[] = {150, 450, 1100}, kFourPackets[] = {40, 40, 500};
  const int lanes = plan.run_bytes / element_bytes / plan.units_per_thread;
  return kLatency[int(plan.scope)] +
         kFourPackets[int(plan.scope)] * ((totals.packets - 1) / (4 * lanes));
}

// What a step loses where a cell's values do not fit its registers, and go through local memory.
float spill_cycles(int values, int registers) {
  constexpr int kForAddresses = 40, kCyclesEach = 8;
  return kCyclesEach * std::max(values + kForAddresses - registers, 0);
}

class Search {
 public:
  Search(const rnn::Shape& shape, const CellNeeds& needs, const Device& device,
         int64_t workspace_bytes, const rnn::Overrides& fixed)
      : shape_(shape),
        needs_(needs),
        device_(device),
        workspace_bytes_(workspace_bytes),
        fixed_(fixed) {}

  std::optional<Plan> best_persistent() {
    for (const rnn::Plan& plan : list(rnn::persistent_plans, shape_)) try_persistent(plan);
    return best_;
  }

  std::optional<Plan> best_of_all() {
    best_persistent();
    if (needs_.totals) return best_;  // the other kernels cannot sum over the units
    for (const rnn::Plan& plan : list(rnn::compact_plans, shape_)) try_compact(plan);
    // A large batch runs in parts, as a thread has the registers for only a few rows.
    for (const int most_rows : {128, 256, 512, 1024}) {
      rnn::Shape part = shape_;
      part.rows = ceil_div(shape_.rows, ceil_div(shape_.rows, most_rows));
      for (const rnn::Plan& plan : list(rnn::wide_plans, part)) try_wide(plan, part);
      if (most_rows >= shape_.rows) break;
    }
    return best_;
  }

 private:
  std::vector<rnn::Plan> list(rnn::PlanLister* plans, const rnn::Shape& shape) const {
    return plans(shape, device_, workspace_bytes_, fixed_);
  }

  void try_persistent(const rnn::Plan& layer) {
    Plan plan{layer, round_up(layer.shared_bytes, kVectorBytes), layer.workspace_bytes};
    if (!needs_.allows(plan.units_per_thread, shape_.units)) return;
    const int registers =
        device_.architecture().has_setmaxnreg() ? rnn::RegisterSplit(plan).cell : 168;
    float per_step = spill_cycles(plan.units_per_thread * needs_.registers, registers);
    if (needs_.totals) {
      const int size = element_bytes(shape_.format);
      const TotalsPlan totals(plan, size);
      const int bytes = 2 * plan.tiles * totals.bytes;
      if (plan.scope == Scope::kGrid) {
        plan.workspace_bytes += std::min<int64_t>(groups(plan), plan.groups_at_once) * bytes;
      } else {
        plan.shared_bytes = plan.totals_start + kTotalsBarrierBytes + bytes;
      }
      if (plan.tiles > kMostTilesWithTotals || plan.shared_bytes > device_.shared_bytes ||
          plan.workspace_bytes > workspace_bytes_)
        return;
      per_step += needs_.totals * totals_cycles(plan, totals, size);
    }
    consider(plan, cycles_in_waves(plan, per_step));
  }

  void try_compact(const rnn::Plan& plan) {
    const int values = plan.units_per_thread * needs_.registers +
                       rnn::fetched_registers(plan, shape_, needs_.loads);
    if (shape_.units % plan.units_per_thread) return;
    const float spills = spill_cycles(values, rnn::compact_cell_registers(plan));
    consider({plan}, rnn::compact_margin(shape_.format) * cycles_in_waves(plan, spills));
  }

  void try_wide(const rnn::Plan& plan, const rnn::Shape& part) {
    const rnn::WidePlan& wide = plan.wide;
    if (needs_.products > 1 || wide.visits() > kMostWideVisits) return;
    // About a quarter of a row's values wait for its next visit.
    const int values = rnn::kUnitsPerThread * needs_.registers * (wide.visits() + 3) / 4;
    const float spills = wide.visits() * spill_cycles(values, wide.cell_registers()) *
                         rnn::kPlannedSteps * ceil_div(part.layers(), plan.groups_at_once);
    consider({plan}, ceil_div(shape_.rows, wide.all_rows()) * (plan.cycles + spills));
  }

  int64_t groups(const rnn::Plan& plan) const {
    return int64_t(plan.groups_per_layer) * shape_.layers();
  }

  float cycles_in_waves(const rnn::Plan& plan, float more_per_step) const {
    return rnn::estimate_cycles(plan, shape_, device_, rnn::kPlannedSteps * needs_.products) +
           more_per_step * rnn::kPlannedSteps * ceil_div(groups(plan), plan.groups_at_once);
  }

  void consider(Plan plan, float cycles) {
    plan.cycles = cycles;
    if (!best_ || cycles < best_->cycles) best_ = plan;
  }

  const rnn::Shape& shape_;
  const CellNeeds& needs_;
  const Device& device_;
  const int64_t workspace_bytes_;
  const rnn::Overrides& fixed_;
  std::optional<Plan> best_;
};

}  // namespace

std::optional<Plan> choose_plan(const rnn::Shape& shape, const CellNeeds& needs,
                                const Device& device, int64_t workspace_bytes,
                                const rnn::Overrides& overrides) {
  return Search(shape, needs, device, workspace_bytes, overrides).best_of_all();
}

float estimate_step_cycles(const Plan& plan, const rnn::Shape& shape, const Device& device) {
  return (plan.cycles - rnn::estimate_cycles(plan, shape, device, 0)) / rnn::kPlannedSteps;
}

bool fits_on_chip(const rnn::Shape& shape, const CellNeeds& needs, const Device& device) {
  return Search(shape, needs, device, rnn::full_workspace_bytes(shape), {})
      .best_persistent()
      .has_value();
}

}  // namespace seqops::scan

// Chooses among the recurrent planner's plans for a generated cell. Needs no GPU.
#pragma once

#include <optional>

#include "rnn/planner/plan.h"

namespace seqops::scan {

// All that the planner knows of a generated cell, besides its gates.
struct CellNeeds {
  int products, totals;  // how many exchanges of each kind a step has
  int loads;             // the values that a unit reads at each step
  int registers;         // about how many a unit holds
  auto operator<=>(const CellNeeds&) const = default;

  // Whether a thread can take that many of a row's units.
  bool allows(int units_per_thread, int units) const {
    return units % units_per_thread == 0 &&
           (units_per_thread == 1 || units_per_thread * registers <= 96);
  }
};

// Its shared memory and its workspace end with the buffers for the totals, which start here.
struct Plan : rnn::Plan {
  int totals_start;
  int64_t totals_mailboxes_start;
};

// The fastest by its estimate, if there is any.
std::optional<Plan> choose_plan(const rnn::Shape& shape, const CellNeeds& needs,
                                const Device& device, int64_t workspace_bytes,
                                const rnn::Overrides& overrides);

float estimate_step_cycles(const Plan& plan, const rnn::Shape& shape, const Device& device);

// Whether the persistent kernel has a plan. It then has one for any batch, in waves.
bool fits_on_chip(const rnn::Shape& shape, const CellNeeds& needs, const Device& device);

}  // namespace seqops::scan

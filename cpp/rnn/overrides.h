// Reads the planner's choices that a test has fixed.
#pragma once

#include "host/call.h"
#include "rnn/planner/plan.h"

namespace seqops::rnn {

inline Overrides overrides_for(const Call& call, bool backward) {
  // Few variants fit both passes of a layer, so a test can fix them for one pass alone.
  if (call.text_or_empty("rnn_pass") == (backward ? "forward" : "backward")) return {};
  const auto fixed = [&](const char* name) { return int(call.integer_or(name, 0)); };
  return {std::string(call.text_or_empty("rnn_scope")), fixed("rnn_tiles"),
          fixed("rnn_units_per_thread"), fixed("rnn_stack"), fixed("rnn_splits")};
}

}  // namespace seqops::rnn

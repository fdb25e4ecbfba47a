// Reads the parts of a call that built-in and generated cells have in common.
#pragma once

#include "host/call.h"
#include "rnn/weight_gradient.h"

namespace seqops::rnn {

// The planner's choices that a test has fixed.
inline Overrides overrides_for(const Call& call, bool backward) {
  // Few variants fit both passes of a layer, so a test can fix them for one pass alone.
  if (call.text_or_empty("rnn_pass") == (backward ? "forward" : "backward")) return {};
  const auto fixed = [&](const char* name) { return int(call.integer_or(name, 0)); };
  return {std::string(call.text_or_empty("rnn_scope")),
          fixed("rnn_tiles"),
          fixed("rnn_units_per_thread"),
          fixed("rnn_stack"),
          fixed("rnn_splits"),
          fixed("rnn_sharers")};
}

// Three results from `first` on: w_ih's gradient, w_hh's, and a workspace for them.
inline WeightGradients gradients_at(const Call& call, const MoreResults& results, size_t first) {
  const Buffer<void> workspace = results[first + 2];
  return {bool(call.integer("float32_gradients")), results[first].data(), results[first + 1].data(),
          static_cast<char*>(workspace.data()), workspace.bytes()};
}

}  // namespace seqops::rnn

// Launches the dropout kernel.
#pragma once

#include "dropout/kernels/arguments.h"
#include "host/stream.h"

namespace seqops::dropout {

inline void run(const Problem& p, Stream& stream) {
  const int64_t runs = p.instances * p.rows * p.runs_per_row();
  const auto launch = [&](const char* index) {
    stream.launch({"dropout/kernels/dropout.cuh",
                   instantiation("dropout::drop_elements", element_name(p.format), index)},
                  {ceil_div(runs, kThreads), kThreads}, p);
  };
  stream.by_length(runs > INT32_MAX, [&] { launch("int64_t"); }, [&] { launch("uint32_t"); });
}

}  // namespace seqops::dropout

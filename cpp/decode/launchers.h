// Launches the beam search.
#pragma once

#include "decode/kernels/arguments.h"
#include "host/stream.h"

namespace seqops::decode {

void search(const Problem& problem, Stream& stream);

}  // namespace seqops::decode

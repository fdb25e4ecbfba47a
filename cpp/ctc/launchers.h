// Launches the CTC kernels.
#pragma once

#include "ctc/kernels/arguments.h"
#include "host/stream.h"

namespace seqops::ctc {

// Each of these fills the problem's emissions first.
void sum_paths(const LossArguments& arguments, Stream& stream);
void best_path(const AlignArguments& arguments, Stream& stream);

void logit_gradient(const GradientArguments& arguments, Stream& stream);

}  // namespace seqops::ctc

// Never launched. The driver says how many clusters run at once only when given a kernel.
#pragma once

namespace seqops {

__global__ void occupancy_probe() {}

}  // namespace seqops

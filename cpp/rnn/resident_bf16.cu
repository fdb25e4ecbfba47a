#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernel resident_kernel<Bfloat16Math, Home::kBlock>(bool);
template ResidentKernel resident_kernel<Bfloat16Math, Home::kGrid>(bool);
}  // namespace seqops::rnn

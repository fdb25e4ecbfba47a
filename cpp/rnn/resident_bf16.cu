#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernels resident_kernels<Bfloat16Math>(bool, Home);
}

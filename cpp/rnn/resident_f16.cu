#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernels resident_kernels<Float16Math>(bool, Home);
}

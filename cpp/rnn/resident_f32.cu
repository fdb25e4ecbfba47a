#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernels resident_kernels<Float32Math>(bool, Home);
}

#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernels resident_kernels<TensorFloat32Math>(bool, Home);
}

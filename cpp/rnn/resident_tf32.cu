#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernel resident_kernel<TensorFloat32Math, Home::kBlock>(bool);
template ResidentKernel resident_kernel<TensorFloat32Math, Home::kGrid>(bool);
}  // namespace seqops::rnn

#include "rnn/resident_kernel.cuh"

namespace seqops::rnn {
template ResidentKernel resident_kernel<Bfloat16Math, Home::kCluster>(bool);
template ResidentKernel resident_kernel<Float16Math, Home::kCluster>(bool);
template ResidentKernel resident_kernel<TensorFloat32Math, Home::kCluster>(bool);
template ResidentKernel resident_kernel<Float32Math, Home::kCluster>(bool);
}  // namespace seqops::rnn

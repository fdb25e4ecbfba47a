#include "rnn/persistent_kernel.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<Bfloat16Math, Home::kCluster>(bool);
template PersistentKernel persistent_kernel<Float16Math, Home::kCluster>(bool);
template PersistentKernel persistent_kernel<TensorFloat32Math, Home::kCluster>(bool);
template PersistentKernel persistent_kernel<Float32Math, Home::kCluster>(bool);
}  // namespace seqops::rnn

#include "rnn/kernels/persistent.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<Bfloat16Math, Scope::kCluster>(bool);
template PersistentKernel persistent_kernel<Float16Math, Scope::kCluster>(bool);
template PersistentKernel persistent_kernel<TensorFloat32Math, Scope::kCluster>(bool);
template PersistentKernel persistent_kernel<Float32Math, Scope::kCluster>(bool);
}  // namespace seqops::rnn

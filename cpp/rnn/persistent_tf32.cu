#include "rnn/persistent_kernel.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<TensorFloat32Math, Home::kBlock>(bool);
template PersistentKernel persistent_kernel<TensorFloat32Math, Home::kGrid>(bool);
}  // namespace seqops::rnn

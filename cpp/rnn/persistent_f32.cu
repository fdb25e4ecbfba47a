#include "rnn/kernels/persistent.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<Float32Math, Scope::kBlock>(bool);
template PersistentKernel persistent_kernel<Float32Math, Scope::kGrid>(bool);
}  // namespace seqops::rnn

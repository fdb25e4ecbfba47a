#include "rnn/kernels/persistent.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<Bfloat16Math, Scope::kBlock>(bool);
template PersistentKernel persistent_kernel<Bfloat16Math, Scope::kGrid>(bool);
}  // namespace seqops::rnn

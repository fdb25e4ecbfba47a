#include "rnn/persistent_kernel.cuh"

namespace seqops::rnn {
template PersistentKernel persistent_kernel<Float16Math, Home::kBlock>(bool);
template PersistentKernel persistent_kernel<Float16Math, Home::kGrid>(bool);
}  // namespace seqops::rnn

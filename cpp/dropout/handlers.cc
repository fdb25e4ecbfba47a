// The dropout handler. jax_seqops/_dropout/primitives.py gives its buffers in the same order.
#include "dropout/problem.h"
#include "host/call.h"

namespace seqops::dropout {
namespace {

void apply(const Call& call) {
  const Tensor x = call.operand(0);
  run({.format = x.format(),
       .instances = x.instances(),
       .rows = x.rows(),
       .columns = x.size(1),
       .x = x.data(),
       .row_numbers = call.operand(1).data<uint32_t>(),
       .keys = call.operand(2).data<uint32_t>(),
       .thresholds = call.operand(3).data<uint32_t>(),
       .scales = call.operand(4).data<float>(),
       .y = call.result(0).data()},
      call.stream);
}

}  // namespace
}  // namespace seqops::dropout

SEQOPS_DEFINE_HANDLER(seqops_dropout, seqops::dropout::apply);

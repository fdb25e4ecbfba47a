// The dropout handler, which jax_seqops/_dropout/primitives.py calls.
#include "dropout/launchers.h"
#include "host/handler.h"

namespace seqops::dropout {
namespace {

void apply(const Call& call, In<AnyFloat> x, In<uint32_t> row_numbers, In<uint32_t> keys,
           In<uint32_t> thresholds, In<float> scales, Out<AnyFloat> y) {
  run({.format = x.format(),
       .instances = x.instances(),
       .rows = x.rows(),
       .columns = x.size(1),
       .x = x.data(),
       .row_numbers = row_numbers.data(),
       .keys = keys.data(),
       .thresholds = thresholds.data(),
       .scales = scales.data(),
       .y = y.data()},
      call.stream);
}

}  // namespace

Handlers handlers() { return {{"dropout", handler_for<apply>()}}; }

}  // namespace seqops::dropout

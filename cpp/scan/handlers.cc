// The handler for both passes of a generated cell, which jax_seqops/_scan/primitives.py calls.
#include "host/handler.h"
#include "rnn/call.h"
#include "scan/launchers.h"

namespace seqops::scan {
namespace {

// `clock` is [rows][T][0], in the dtype of the products. The last of the results is the workspace.
//
// With the attribute `gradient_gates`, a backward pass also makes one matrix's gradient, whose
// three results come before the workspace. Two more attributes say which sequences are its factors.
void run(const Call& call, In<float> first_state, In<AnyFloat> clock, In<AnyFloat> matrices,
         In<float> constants, MoreOperands loads, Out<float> last_state, MoreResults stores) {
  const auto integer = [&](const char* name) { return int(call.integer(name)); };
  Problem p{call.text("source"),
            {integer("products"), integer("totals"), integer("loads"), integer("registers")}};
  rnn::Problem& layers = p.layers;
  layers.gates = layers.biases = integer("gates");
  layers.format = clock.format(call.integer("exact")), layers.backward = call.integer("backward");
  layers.instances = first_state.instances(), layers.rows = first_state.rows(),
  layers.steps = clock.size(1);
  layers.directions = first_state.size(1), layers.units = first_state.size(4);
  layers.weights = matrices.data();

  const bool has_gradient = call.has("gradient_gates");
  const int stored_arrays = int(stores.size()) - (has_gradient ? 4 : 1);
  if (stored_arrays < 0 || loads.size() + stored_arrays > kMostArrays)
    throw std::runtime_error("a fused scan has no workspace, or too many sequences");
  const Buffer<void> workspace = stores[stores.size() - 1];
  layers.workspace = static_cast<char*>(workspace.data()),
  layers.workspace_bytes = workspace.bytes();

  p.arrays = {layers.steps,
              int(first_state.size(2)),
              bool(call.integer("reverse")),
              first_state.instances() * first_state.rows(),
              0,
              constants.data(),
              first_state.data(),
              last_state.data()};
  p.loaded_arrays = loads.size();
  const auto add = [&](const Buffer<void>& sequence) {
    p.arrays.sequences[p.element_bytes.size()] = sequence.data();
    p.element_bytes.push_back(sequence.size(4) == layers.units ? element_bytes(sequence.format())
                                                               : 0);
  };
  for (size_t i = 0; i < loads.size(); ++i) add(loads[i]);
  for (int i = 0; i < stored_arrays; ++i) add(stores[i]);
  const rnn::Overrides overrides = rnn::overrides_for(call, layers.backward);
  if (!has_gradient) return run_cell(p, overrides, call.stream);
  const MatrixGradient gradient{integer("gradient_gates"), integer("gradient_operand"),
                                integer("gradient_product"),
                                rnn::gradients_at(call, stores, stored_arrays)};
  run_with_matrix_gradient(p, gradient, overrides, call.stream);
}

}  // namespace

Handlers handlers() { return {{"scan", handler_for<run>()}}; }

}  // namespace seqops::scan

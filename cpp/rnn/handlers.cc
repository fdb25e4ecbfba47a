// The recurrent handlers, which jax_seqops/_rnn/primitives.py calls.
#include <cmath>

#include "host/handler.h"
#include "rnn/launchers.h"
#include "rnn/overrides.h"

namespace seqops::rnn {
namespace {

// Completes `p`, which has all its other buffers, and runs it.
void run(const Call& call, Problem p, const In<AnyFloat>& gates, const Out<uint8_t>& workspace) {
  p.format = gates.format(call.integer("exact"));
  p.clip = call.real("cell_clip");
  const Cell cell =
      cell_named(call.text("cell"), p.format, call.integer("relu"), std::isfinite(p.clip));
  p.gates = cell.counts.gates, p.biases = cell.counts.biases;
  p.instances = gates.instances(), p.rows = gates.rows(), p.steps = gates.size(1);
  p.directions = gates.size(2), p.units = gates.size(3) / p.gates;
  p.padding_units = call.integer_or("padding_units", 0);
  p.reverse = call.integer("reverse");
  p.gates_in = gates.data();
  p.workspace = reinterpret_cast<char*>(workspace.data()), p.workspace_bytes = workspace.bytes();
  run_layers(cell, p, overrides_for(call, p.backward), call.stream);
}

void forward(const Call& call, In<AnyFloat> inputs, In<AnyFloat> weights, In<float> bias,
             In<int32_t> lengths, In<uint8_t> resets, In<float> h0, In<float> c0, Out<AnyFloat> y,
             Out<float> h, Out<float> c, Out<AnyFloat> gates, Out<AnyFloat> h_prev,
             Out<AnyFloat> extra, Out<uint8_t> workspace) {
  Problem p{};
  p.weights = weights.data(), p.bias = bias.data(), p.lengths = lengths.data(),
  p.resets = resets.data();
  p.h_in = h0.data(), p.c_in = c0.data();
  p.y = y.data(), p.h_out = h.data(), p.c_out = c.data();
  p.gates_out = gates.data(), p.h_prev = h_prev.data(), p.extra_out = extra.data();
  run(call, p, inputs, workspace);
}

void backward(const Call& call, In<AnyFloat> gates, In<AnyFloat> weights, In<float> bias,
              In<int32_t> lengths, In<uint8_t> resets, In<AnyFloat> extra, In<AnyFloat> h_prev,
              In<AnyFloat> d_y, In<float> d_h, In<float> d_c, Out<AnyFloat> d_gates,
              Out<AnyFloat> d_extra, Out<float> d_bias, Out<float> d_h0, Out<float> d_c0,
              Out<uint8_t> workspace) {
  Problem p{};
  p.backward = true;
  p.weights = weights.data(), p.bias = bias.data(), p.lengths = lengths.data(),
  p.resets = resets.data();
  p.extra_in = extra.data(), p.h_prev = h_prev.data();
  p.y = d_y.data(), p.h_in = d_h.data(), p.c_in = d_c.data();
  p.gates_out = d_gates.data(), p.extra_out = d_extra.data(), p.bias_gradient = d_bias.data();
  p.h_out = d_h0.data(), p.c_out = d_c0.data();
  run(call, p, gates, workspace);
}

}  // namespace

Handlers handlers() {
  return {{"rnn_forward", handler_for<forward>()}, {"rnn_backward", handler_for<backward>()}};
}

}  // namespace seqops::rnn

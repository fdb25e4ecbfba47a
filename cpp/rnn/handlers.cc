// The recurrent handlers, which jax_seqops/_rnn/primitives.py and pair.py call.
#include <cmath>

#include "host/handler.h"
#include "rnn/call.h"
#include "rnn/input_gemm.h"

namespace seqops::rnn {
namespace {

// Completes `p`, which has all its other buffers, and returns its cell. `y` is a single layer's.
template <class Byte>
Cell complete(Problem& p, const Call& call, const Buffer<AnyFloat>& y,
              const Buffer<Byte>& workspace, bool is_pair) {
  p.format = y.format(call.integer("exact"));
  p.clip = call.real("cell_clip");
  Cell cell = cell_named(call.text("cell"), p.format, call.integer("relu"), std::isfinite(p.clip));
  p.instances = y.instances(), p.rows = y.rows(), p.steps = y.size(1);
  p.directions = y.size(2), p.units = y.size(3);
  if (is_pair) {
    p.pair_input_gates = cell.counts.gates, p.steps += 1, p.units *= 2;
    cell = pair_of(cell, p.format);
  }
  p.gates = cell.counts.gates, p.biases = cell.counts.biases;
  // Only ReLU needs this, and has no pairs.
  p.padding_units = is_pair ? 0 : call.integer_or("padding_units", 0);
  p.reverse = call.integer("reverse");
  p.y = y.data();
  p.workspace = reinterpret_cast<char*>(workspace.data()), p.workspace_bytes = workspace.bytes();
  return cell;
}

// With `w_ih`, `inputs` is x itself. That is for the fused kernel, unless the attribute
// `overlapped_inputs` gives x's width. Then our GEMM writes to `gates`, even in inference.
template <bool kPair>
void forward(const Call& call, In<AnyFloat> inputs, In<AnyFloat> weights, In<float> bias,
             In<int32_t> lengths, In<uint8_t> resets, In<float> h0, In<float> c0,
             std::optional<In<AnyFloat>> w_ih, Out<AnyFloat> y, Out<float> h, Out<float> c,
             Out<AnyFloat> gates, Out<AnyFloat> h_prev, Out<AnyFloat> extra,
             Out<uint8_t> workspace) {
  Problem p{};
  p.weights = weights.data(), p.bias = bias.data(), p.lengths = lengths.data(),
  p.resets = resets.data();
  p.h_in = h0.data(), p.c_in = c0.data(), p.h_out = h.data(), p.c_out = c.data();
  p.gates_out = gates.data(), p.h_prev = h_prev.data(), p.extra_out = extra.data();
  InputFactors factors{.inputs = int(call.integer_or("overlapped_inputs", 0))};
  if (!w_ih) {
    p.gates_in = inputs.data();
  } else if (factors.inputs) {
    factors.x = inputs.data(), factors.w_ih = w_ih->data();
    p.gates_in = factors.gates = gates.data();
    if (!p.h_prev) p.gates_out = nullptr;
  } else {
    p.x = inputs.data(), p.input_weights = w_ih->data(), p.inputs = inputs.size(2);
    p.may_fuse = true, p.saves = p.gates_out != nullptr;
  }
  const Cell cell = complete(p, call, y, workspace, kPair);
  if (!factors.inputs) return run_layers(cell, p, overrides_for(call, false), call.stream);
  run_with_input_gemm(cell, p, factors, overrides_for(call, false), call.stream);
}

// A pair has no gradient for `extra`, and gives that of its gates' input side in that place.
//
// The last result is the workspace. If there is an `x`, even an absent one, those for the
// weights' gradients come before it.
template <bool kPair>
void backward(const Call& call, In<AnyFloat> gates, In<AnyFloat> weights, In<float> bias,
              In<int32_t> lengths, In<uint8_t> resets, In<AnyFloat> extra, In<AnyFloat> h_prev,
              In<AnyFloat> d_y, In<float> d_h, In<float> d_c, std::optional<In<AnyFloat>> x,
              Out<AnyFloat> d_gates, Out<AnyFloat> d_extra, Out<float> d_bias, Out<float> d_h0,
              Out<float> d_c0, MoreResults rest) {
  Problem p{};
  p.backward = true;
  p.weights = weights.data(), p.bias = bias.data(), p.lengths = lengths.data(),
  p.resets = resets.data();
  p.gates_in = gates.data(), p.extra_in = extra.data(), p.h_prev = h_prev.data();
  p.h_in = d_h.data(), p.c_in = d_c.data();
  p.gates_out = d_gates.data(), p.bias_gradient = d_bias.data();
  (kPair ? p.input_gradient : p.extra_out) = d_extra.data();
  p.h_out = d_h0.data(), p.c_out = d_c0.data();
  p.may_fuse = !kPair;
  const Cell cell = complete(p, call, d_y, rest[rest.size() - 1], kPair);
  if (!x) return run_layers(cell, p, overrides_for(call, true), call.stream);
  run_with_weight_gradients(cell, p, x->data(), x->data() ? x->size(2) : 0,
                            gradients_at(call, rest, 0), overrides_for(call, true), call.stream);
}

}  // namespace

Handlers handlers() {
  return {{"rnn_forward", handler_for<forward<false>>()},
          {"rnn_backward", handler_for<backward<false>>()},
          {"rnn_pair_forward", handler_for<forward<true>>()},
          {"rnn_pair_backward", handler_for<backward<true>>()}};
}

}  // namespace seqops::rnn

// The equations of each cell, for one unit at one step. Every recurrent kernel uses these.
//
// `forward` takes the input side `x` and the hidden side `p` of the gates, updates the state, and
// leaves in `Saved` what the gradient needs. Gates are saved before their activation, and before
// their bias where they have a sigmoid: rounded after either, a forget gate near 1 loses its slope.
//
// The gradient comes in two parts. `jacobian` needs only what was saved, so it runs while a kernel
// waits. `backward` is linear, and is all that lies between one step's GEMM and the next. It
// turns the gradient of the new state into that of the old, less what passes through the GEMM,
// and gives one gradient per bias. The first kGates of those belong to the input side, and
// `hidden_side` says which belongs to a gate's GEMM. kUnbounded says that h can become infinite.
#pragma once

#include "device/ptx.cuh"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

// A function's value and its derivative.
struct Dual {
  float value, slope;
};

template <bool kExact>
struct Activations {
  __device__ static float exp(float x) { return kExact ? expf(x) : ptx::exp2(x * 1.44269504f); }
  __device__ static float inverse(float x) {
    const float r = ptx::reciprocal(x);
    return kExact ? fmaf(r, fmaf(-x, r, 1.f), r) : r;
  }
  __device__ static float tanh(float x) { return kExact ? tanhf(x) : ptx::tanh(x); }

  // Not through tanh.approx, whose absolute error swamps a gate near 0 or 1.
  __device__ static float sigmoid(float x) {
    return kExact ? dual_sigmoid(x).value : inverse(1.f + exp(-x));
  }

  __device__ static Dual dual_sigmoid(float x) {
    const float e = exp(-fabsf(x)), r = inverse(1.f + e);
    return {x < 0.f ? e * r : r, e * r * r};
  }

  __device__ static Dual dual_tanh(float x) { return {tanh(x), 4.f * dual_sigmoid(2.f * x).slope}; }
};

// A state, or its gradient.
struct State {
  float h, c;
};

template <int kGates>
struct Saved {
  float gates[kGates], extra;
};

// `extra` is the cell state before the step.
template <bool kExact, bool kClips>
struct Lstm {
  using Act = Activations<kExact>;
  static constexpr int kGates = kLstm.gates, kBiases = kLstm.biases;
  static constexpr bool kHasExtra = true, kReadsHPrev = false, kUnbounded = false;
  __device__ static constexpr int hidden_side(int gate) { return gate; }

  __device__ static float clamp(float c, float clip) {
    return kClips && fabsf(c) > clip ? copysignf(clip, c) : c;
  }

  __device__ static Saved<4> forward(float clip, const float* x, const float* p, const float* bias,
                                     State& state) {
    const Saved<4> s{{x[0] + p[0], x[1] + p[1], x[2] + p[2], x[3] + p[3]}, state.c};
    const float i = Act::sigmoid(s.gates[0] + bias[0]), f = Act::sigmoid(s.gates[1] + bias[1]);
    const float g = Act::tanh(s.gates[2] + bias[2]), o = Act::sigmoid(s.gates[3] + bias[3]);
    state.c = clamp(fmaf(f, state.c, i * g), clip);
    state.h = o * Act::tanh(state.c);
    return s;
  }

  struct Jacobian {
    float h_to_c, c_to_i, c_to_f, c_to_g, c_to_c, h_to_o;
  };

  __device__ static Jacobian jacobian(float clip, const Saved<4>& s, float, const float* bias) {
    const Dual i = Act::dual_sigmoid(s.gates[0] + bias[0]);
    const Dual f = Act::dual_sigmoid(s.gates[1] + bias[1]);
    const Dual g = Act::dual_tanh(s.gates[2] + bias[2]);
    const Dual o = Act::dual_sigmoid(s.gates[3] + bias[3]);
    const float c = fmaf(f.value, s.extra, i.value * g.value);
    const Dual out = Act::dual_tanh(clamp(c, clip));
    const float open = kClips && fabsf(c) > clip ? 0.f : 1.f;
    return {o.value * out.slope,      open * i.slope * g.value, open * f.slope * s.extra,
            open * i.value * g.slope, open * f.value,           o.slope * out.value};
  }

  __device__ static void backward(const Jacobian& k, State& d, float* out) {
    const float dc = fmaf(d.h, k.h_to_c, d.c);
    out[0] = dc * k.c_to_i, out[1] = dc * k.c_to_f, out[2] = dc * k.c_to_g;
    out[3] = d.h * k.h_to_o;
    d = {0.f, dc * k.c_to_c};
  }
};

// The candidate's two sides stay apart: `gates[2]` and `bias[2]` are its input side, `extra` and
// `bias[3]` its hidden side.
template <bool kExact>
struct Gru {
  using Act = Activations<kExact>;
  static constexpr int kGates = kGru.gates, kBiases = kGru.biases;
  static constexpr bool kHasExtra = true, kReadsHPrev = true, kUnbounded = false;
  __device__ static constexpr int hidden_side(int gate) { return gate == 2 ? 3 : gate; }

  __device__ static Saved<3> forward(float, const float* x, const float* p, const float* bias,
                                     State& state) {
    const Saved<3> s{{x[0] + p[0], x[1] + p[1], x[2]}, p[2]};
    const float r = Act::sigmoid(s.gates[0] + bias[0]), z = Act::sigmoid(s.gates[1] + bias[1]);
    const float n = Act::tanh(fmaf(r, s.extra + bias[3], s.gates[2] + bias[2]));
    state.h = fmaf(z, state.h - n, n);
    return s;
  }

  struct Jacobian {
    float to[4], to_h;
  };

  __device__ static Jacobian jacobian(float, const Saved<3>& s, float h_prev, const float* bias) {
    const Dual r = Act::dual_sigmoid(s.gates[0] + bias[0]);
    const Dual z = Act::dual_sigmoid(s.gates[1] + bias[1]);
    const float hidden = s.extra + bias[3];
    const Dual n = Act::dual_tanh(fmaf(r.value, hidden, s.gates[2] + bias[2]));
    const float to_n = (1.f - z.value) * n.slope;
    return {{to_n * hidden * r.slope, (h_prev - n.value) * z.slope, to_n, to_n * r.value}, z.value};
  }

  __device__ static void backward(const Jacobian& k, State& d, float* out) {
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = d.h * k.to[i];
    d.h *= k.to_h;
  }
};

// The gate is saved with its bias, so that rounding cannot move it across ReLU's corner.
template <bool kExact, bool kRelu>
struct Elman {
  using Act = Activations<kExact>;
  static constexpr int kGates = kElman.gates, kBiases = kElman.biases;
  static constexpr bool kHasExtra = false, kReadsHPrev = false, kUnbounded = true;
  __device__ static constexpr int hidden_side(int gate) { return gate; }

  __device__ static Saved<1> forward(float, const float* x, const float* p, const float* bias,
                                     State& state) {
    const float z = x[0] + bias[0] + p[0];
    state.h = kRelu ? (z < 0.f ? 0.f : z) : Act::tanh(z);
    return {{z}, 0.f};
  }

  using Jacobian = float;

  __device__ static Jacobian jacobian(float, const Saved<1>& s, float, const float*) {
    return kRelu ? float(s.gates[0] > 0.f) : Act::dual_tanh(s.gates[0]).slope;
  }

  __device__ static void backward(const Jacobian& slope, State& d, float* out) {
    // Not even an infinite gradient passes a ReLU that is off.
    out[0] = slope == 0.f ? 0.f : d.h * slope;
    d.h = 0.f;
  }
};

}  // namespace seqops::rnn

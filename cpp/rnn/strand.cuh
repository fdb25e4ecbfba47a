// A strand is a few consecutive units of one row of one layer, followed through time by one
// thread. It owns all that a step does besides the product: lengths, resets, the cell, and the
// traffic to global memory.
//
// Steps count in the order that the row takes them, so a row that runs backwards starts at its own
// last element, and every row is active for steps 0 to length - 1. Later steps fill its padding.
#pragma once

#include "common/math.cuh"
#include "rnn/cells.cuh"

namespace seqops::rnn {

__device__ inline int row_length(const Problem& p, int group, int row) {
  return p.lengths ? min(max(p.lengths[int64_t(group) * p.rows + row], 0), p.steps) : p.steps;
}

// Where a strand's data lies. A strand outside the problem has length 0 and stores nothing.
class Track {
 public:
  __device__ Track(const Problem& p, int layer, int row, int unit, bool wanted)
      : real(wanted && row < p.rows && unit < p.units), unit_(real ? unit : 0) {
    const int group = layer / p.directions;
    direction_ = layer % p.directions;
    row_ = int64_t(group) * p.rows + (real ? row : 0);
    origin_ = row_ * p.steps * p.directions + direction_;
    length = real ? row_length(p, group, row) : 0;
    backwards_ = p.reverse || direction_ == 1;
  }

  __device__ int time(int step) const {
    return backwards_ && step < length ? length - 1 - step : step;
  }

  // Offsets into arrays with `count` vectors of H per step, or per row.
  __device__ int64_t at(const Problem& p, int step, int count = 1) const {
    return (origin_ + uint32_t(time(step) * p.directions)) * (count * p.units) + unit_;
  }
  __device__ int64_t in_state(const Problem& p, int count = 1) const {
    return (row_ * p.directions + direction_) * (count * p.units) + unit_;
  }

  // Whether the state is zeroed on its way from `step` to the next. Step -1 is the initial state.
  // Not a bool, so that nothing waits for the load here.
  __device__ uint32_t cut_after(const Problem& p, int step) const {
    const int t = backwards_ ? length - 1 - step : step + 1;
    return p.resets && t >= 0 && t < length ? p.resets[row_ * p.steps + t] : 0;
  }
  __device__ void prefetch_cut(const Problem& p, int step) const {
    if (p.resets) ptx::prefetch_to_l2(p.resets + row_ * p.steps + time(step));
  }

  template <int kBiases, int kUnits>
  __device__ void load_bias(const Problem& p, int layer, float (&bias)[kUnits][kBiases]) const {
#pragma unroll
    for (int b = 0; b < kBiases; ++b) {
      float values[kUnits] = {};
      if (p.bias) load_into(values, p.bias + (int64_t(layer) * kBiases + b) * p.units + unit_);
#pragma unroll
      for (int u = 0; u < kUnits; ++u) bias[u][b] = values[u];
    }
  }

  template <int kUnits>
  __device__ void load_state(const Problem& p, const float* h, const float* c,
                             State (&state)[kUnits]) const {
    float hs[kUnits] = {}, cs[kUnits] = {};
    if (real && h) load_into(hs, h + in_state(p));
    if (real && c) load_into(cs, c + in_state(p));
#pragma unroll
    for (int u = 0; u < kUnits; ++u) state[u] = {hs[u], cs[u]};
  }

  template <int kUnits>
  __device__ void store_state(const Problem& p, const State (&state)[kUnits]) const {
    float hs[kUnits], cs[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) hs[u] = state[u].h, cs[u] = state[u].c;
    if (real) store_as(p.h_out + in_state(p), hs);
    if (real && p.c_out) store_as(p.c_out + in_state(p), cs);
  }

  bool real;
  int length;

 private:
  int unit_, direction_;
  int64_t row_, origin_;
  bool backwards_;
};

template <class Math, int kUnits>
__device__ inline Pack<typename Math::Element, kUnits> as_operand(const float (&values)[kUnits]) {
  auto pack = Pack<typename Math::Element, kUnits>::of(values);
#pragma unroll
  for (uint32_t& word : pack.words) word = Math::prepare(word);
  return pack;
}

// A step is `fetch` (early, to hide its latency), `advance`, and `store`.
template <class Math, class Cell, int kUnits>
class ForwardStrand {
 public:
  using Element = typename Math::Element;
  using Packed = Pack<Element, kUnits>;
  static constexpr int kGates = Cell::kGates;

  struct Fetched {
    Packed gates[kGates];
    uint32_t cut;
  };
  struct Outputs {
    Packed gates[kGates], extra, seen, y;
  };

  __device__ ForwardStrand(const Problem& p, int layer, int row, int unit, bool wanted = true)
      : track(p, layer, row, unit, wanted) {
    track.load_bias(p, layer, bias_);
  }

  __device__ void start(const Problem& p) {
    const bool cut = track.cut_after(p, -1);
    track.load_state(p, cut ? nullptr : p.h_in, cut ? nullptr : p.c_in, state_);
  }
  // Goes on from a state that `finish` left.
  __device__ void resume(const Problem& p) { track.load_state(p, p.h_out, p.c_out, state_); }
  __device__ void finish(const Problem& p) const { track.store_state(p, state_); }

  __device__ void prefetch(const Problem& p, int step) const {
    const Element* from = static_cast<const Element*>(p.gates_in) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) ptx::prefetch_to_l2(from + g * p.units);
    track.prefetch_cut(p, step);
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    Fetched in;
    const Element* from = static_cast<const Element*>(p.gates_in) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) in.gates[g] = Packed::load(from + g * p.units);
    in.cut = track.cut_after(p, step);
    return in;
  }

  // The h that the next step's product reads.
  __device__ Packed operand() const {
    float h[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) h[u] = state_[u].h;
    return as_operand<Math>(h);
  }

  __device__ Outputs advance(const Problem& p, int step, const Fetched& in,
                             const float (&product)[kGates][kUnits]) {
    const bool active = step < track.length;
    float gates[kGates][kUnits], extra[kUnits], seen[kUnits], y[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      float x[kGates], hidden[kGates];
#pragma unroll
      for (int g = 0; g < kGates; ++g) x[g] = in.gates[g][u], hidden[g] = product[g][u];
      State next = state_[u];
      const auto saved = Cell::forward(p.options, x, hidden, bias_[u], next);
#pragma unroll
      for (int g = 0; g < kGates; ++g) gates[g][u] = saved.gates[g];
      extra[u] = saved.extra, seen[u] = state_[u].h, y[u] = next.h;
      const State otherwise = active ? State{} : state_[u];
      state_[u] = active && !in.cut ? next : otherwise;
    }
    Outputs out{{}, Packed::of(extra), Packed::of(seen), Packed::of(y)};
#pragma unroll
    for (int g = 0; g < kGates; ++g) out.gates[g] = Packed::of(gates[g]);
    return out;
  }

  __device__ void store(const Problem& p, int step, const Outputs& out) const {
    if (step >= track.length) return pad(p, step);
    const int64_t at = track.at(p, step);
    out.y.store(static_cast<Element*>(p.y) + at);
    if (!p.gates_out) return;
    out.seen.store(static_cast<Element*>(p.seen) + at);
    if (Cell::kHasExtra) out.extra.store(static_cast<Element*>(p.extra_out) + at);
    Element* to = static_cast<Element*>(p.gates_out) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) out.gates[g].store(to + g * p.units);
  }

  // Zeroes a padded step of what XLA reads. The kernels never use the rest there.
  __device__ void pad(const Problem& p, int step) const {
    if (!track.real) return;
    Packed{}.store(static_cast<Element*>(p.y) + track.at(p, step));
    if (p.seen) Packed{}.store(static_cast<Element*>(p.seen) + track.at(p, step));
  }

  const Track track;

 private:
  float bias_[kUnits][Cell::kBiases];
  State state_[kUnits];
};

// A step is `fetch`, `prepare`, `absorb` (the product of the step after), `retreat`, and `store`.
template <class Math, class Cell, int kUnits>
class BackwardStrand {
 public:
  using Element = typename Math::Element;
  using Packed = Pack<Element, kUnits>;
  static constexpr int kGates = Cell::kGates, kBiases = Cell::kBiases;

  struct Fetched {
    Packed gates[kGates], extra, seen, y;
    uint32_t cut;
  };
  struct Prepared {
    typename Cell::Slopes slopes[kUnits];
    Packed y;
    bool cut;
  };
  struct Outputs {
    float sides[kBiases][kUnits];
    // What a gate gives to the product for the step before.
    __device__ Packed operand(int gate) const {
      return as_operand<Math>(sides[Cell::hidden_side(gate)]);
    }
  };

  __device__ BackwardStrand(const Problem& p, int layer, int row, int unit, bool wanted = true)
      : track(p, layer, row, unit, wanted) {
    track.load_bias(p, layer, bias_);
  }

  __device__ void start(const Problem& p) { track.load_state(p, p.h_in, p.c_in, gradient_); }

  // Goes on from gradients that `suspend` left.
  __device__ void resume(const Problem& p) {
    track.load_state(p, p.h_out, p.c_out, gradient_);
#pragma unroll
    for (int b = 0; b < kBiases; ++b) load_into(bias_gradient_[b], bias_gradient_at(p, b));
  }

  __device__ void suspend(const Problem& p) const {
    track.store_state(p, gradient_);
    if (!track.real) return;
#pragma unroll
    for (int b = 0; b < kBiases; ++b) store_as(bias_gradient_at(p, b), bias_gradient_[b]);
  }

  __device__ void finish(const Problem& p) {
    if (track.cut_after(p, -1)) {
#pragma unroll
      for (State& d : gradient_) d = {};
    }
    suspend(p);
  }

  __device__ void prefetch(const Problem& p, int step) const {
    const Element* from = static_cast<const Element*>(p.gates_in) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) ptx::prefetch_to_l2(from + g * p.units);
    const int64_t at = track.at(p, step);
    ptx::prefetch_to_l2(static_cast<const Element*>(p.y) + at);
    if (Cell::kHasExtra) ptx::prefetch_to_l2(static_cast<const Element*>(p.extra_in) + at);
    if (Cell::kReadsSeen) ptx::prefetch_to_l2(static_cast<const Element*>(p.seen) + at);
    track.prefetch_cut(p, step);
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    Fetched in{};
    const Element* from = static_cast<const Element*>(p.gates_in) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) in.gates[g] = Packed::load(from + g * p.units);
    const int64_t at = track.at(p, step);
    in.y = Packed::load(static_cast<const Element*>(p.y) + at);
    if (Cell::kHasExtra) in.extra = Packed::load(static_cast<const Element*>(p.extra_in) + at);
    if (Cell::kReadsSeen) in.seen = Packed::load(static_cast<const Element*>(p.seen) + at);
    in.cut = track.cut_after(p, step);
    return in;
  }

  __device__ Prepared prepare(const Problem& p, const Fetched& in) const {
    Prepared ready;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Saved<kGates> saved;
#pragma unroll
      for (int g = 0; g < kGates; ++g) saved.gates[g] = in.gates[g][u];
      saved.extra = in.extra[u];
      ready.slopes[u] = Cell::slopes(p.options, saved, in.seen[u], bias_[u]);
    }
    ready.y = in.y, ready.cut = in.cut;
    return ready;
  }

  __device__ void absorb(const float (&product)[kUnits]) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) gradient_[u].h += product[u];
  }

  __device__ Outputs retreat(int step, const Prepared& ready) {
    const bool active = step < track.length;
    Outputs out;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State d = ready.cut ? State{} : gradient_[u];
      d.h += ready.y[u];
      float sides[kBiases];
      Cell::backward(ready.slopes[u], d, sides);
      gradient_[u] = active ? d : gradient_[u];
#pragma unroll
      for (int b = 0; b < kBiases; ++b) out.sides[b][u] = active ? sides[b] : 0.f;
    }
    return out;
  }

  __device__ void store(const Problem& p, int step, const Outputs& out) {
#pragma unroll
    for (int b = 0; b < kBiases; ++b) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) bias_gradient_[b][u] += out.sides[b][u];
    }
    if (!track.real) return;
    Element* to = static_cast<Element*>(p.gates_out) + track.at(p, step, kGates);
#pragma unroll
    for (int g = 0; g < kGates; ++g) store_as(to + g * p.units, out.sides[g]);
    if constexpr (kBiases > kGates) {
      store_as(static_cast<Element*>(p.extra_out) + track.at(p, step), out.sides[kGates]);
    }
  }

  __device__ void pad(const Problem& p, int step) { store(p, step, Outputs{}); }

  const Track track;

 private:
  __device__ float* bias_gradient_at(const Problem& p, int b) const {
    return p.bias_gradient + track.in_state(p, kBiases) + b * p.units;
  }

  float bias_[kUnits][kBiases];
  float bias_gradient_[kBiases][kUnits] = {};
  State gradient_[kUnits];
};

}  // namespace seqops::rnn

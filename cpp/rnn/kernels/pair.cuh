// Runs a pair of stacked layers as one of twice the units, with the upper layer a step behind: a
// wavefront. The lower layer's last h is then the upper one's input, so one GEMM serves both:
//
//                  lower gates   upper gates
//     lower h    [ lower w_hh    upper w_ih ]
//     upper h    [ 0             upper w_hh ]
//
// The problem counts the pair's units and steps, and so do the arrays that forward saves. A row has
// one step more than its layers: the upper one sits out the first, and the lower one the last. The
// gates' input side and its gradient are the lower layer's alone, and y is the upper one's.
#pragma once

#include "rnn/kernels/units.cuh"

namespace seqops::rnn {

// kInputGates of a cell's gates have an input side.
template <class Cell, int kInputGates = Cell::kGates>
struct Pair : Cell {};

// A GRU whose GEMM may give the candidate's input side too, which so becomes a gate of its own.
template <bool kExact>
struct GruOfFourGates : Gru<kExact> {
  static constexpr int kGates = kGru.biases;
  static constexpr bool kHasExtra = false;
  __device__ static constexpr int hidden_side(int gate) { return gate; }

  __device__ static Saved<4> forward(float clip, const float* x, const float* p, const float* bias,
                                     State& state) {
    const float inputs[] = {x[0], x[1], x[2] + p[2]}, hidden[] = {p[0], p[1], p[3]};
    const Saved<3> s = Gru<kExact>::forward(clip, inputs, hidden, bias, state);
    return {{s.gates[0], s.gates[1], s.gates[2], s.extra}};
  }

  __device__ static auto jacobian(float clip, const Saved<4>& s, float h_prev, const float* bias) {
    const Saved<3> saved{{s.gates[0], s.gates[1], s.gates[2]}, s.gates[3]};
    return Gru<kExact>::jacobian(clip, saved, h_prev, bias);
  }
};

template <class Base>
struct PairIndexer : Base {
  using Base::Base;

  __device__ bool is_upper(const Problem& p) const { return this->unit_ >= p.units / 2; }
  // As the vector's own layer counts it.
  __device__ int own_step(const Problem& p, int step) const { return step - is_upper(p); }
  __device__ bool is_active(const Problem& p, int step) const {
    return uint32_t(own_step(p, step)) < max(this->length - 1, 0);
  }

  // The vector's part of an array [G, B, T - 1, H / 2, kCount], at the nearest step that it has.
  template <class Element, int kCount = 1>
  __device__ Element* in_own_layer(const Problem& p, const void* array, int step) const {
    const int units = p.units / 2, own = min(max(own_step(p, step), 0), p.steps - 2);
    const uint32_t t = own < this->mirror_ ? this->mirror_ - 1 - own : own;
    const int64_t origin = this->row_ * (p.steps - 1) * units + this->unit_ - is_upper(p) * units;
    return static_cast<Element*>(const_cast<void*>(array)) +
           (origin + uint64_t(t) * uint32_t(units)) * kCount;
  }
  template <class Element>
  __device__ Element* output_at(const Problem& p, int step) const {
    return in_own_layer<Element>(p, p.y, step);
  }
};

template <class Math, class Cell, int kInputGates, int kUnits, class Index>
class ForwardUnits<Math, Pair<Cell, kInputGates>, kUnits, Index>
    : public ForwardUnits<Math, Cell, kUnits, PairIndexer<Index>> {
  using Base = ForwardUnits<Math, Cell, kUnits, PairIndexer<Index>>;

 public:
  using Base::Base, Base::index;
  using typename Base::Element, typename Base::Outputs, typename Base::Packed;
  using Fetched = Pack<Element, kUnits * kInputGates>;

  __device__ void prefetch(const Problem& p, int step) const {
    ptx::prefetch_to_l2(input_at(p, step));
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    return index.is_upper(p) ? Fetched{} : Fetched::load(input_at(p, step));
  }

  __device__ Outputs advance(const Problem& p, int step, const Fetched& in,
                             const float (&product)[kUnits * Cell::kGates]) {
    float x[kUnits * Cell::kGates] = {};
#pragma unroll
    for (int i = 0; i < kUnits * kInputGates; ++i)
      x[i / kInputGates * Cell::kGates + i % kInputGates] = in[i];
    return Base::advance(p, step, x, false, product);
  }

  __device__ void store(const Problem& p, int step, const Outputs& out) const {
    store_output(p, step, index.is_active(p, step) ? Packed::of(out.y) : Packed{});
    this->save(p, step, out);
  }

  __device__ void pad(const Problem& p, int step) const {
    store_output(p, step, {});
    if (p.h_prev) this->write(p, p.h_prev, step, Packed{});
  }

 private:
  __device__ Element* input_at(const Problem& p, int step) const {
    return index.template in_own_layer<Element, kInputGates>(p, p.gates_in, step);
  }

  __device__ void store_output(const Problem& p, int step, const Packed& y) const {
    index.store(index.real && index.is_upper(p) && step > 0,
                index.template output_at<Element>(p, step), y);
  }
};

template <class Math, class Cell, int kInputGates, int kUnits, class Index>
class BackwardUnits<Math, Pair<Cell, kInputGates>, kUnits, Index>
    : public BackwardUnits<Math, Cell, kUnits, PairIndexer<Index>> {
  using Base = BackwardUnits<Math, Cell, kUnits, PairIndexer<Index>>;

 public:
  using Base::Base, Base::index;
  using typename Base::Element, typename Base::Fetched, typename Base::Outputs;

  __device__ void prefetch(const Problem& p, int step) const {
    this->prefetch_saved(p, step);
    ptx::prefetch_to_l2(index.template output_at<Element>(p, step));
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    Fetched in = this->fetch_saved(p, step);
    if (index.is_upper(p)) in.y = Base::Packed::load(index.template output_at<Element>(p, step));
    return in;
  }

  __device__ void store(const Problem& p, int step, const Outputs& out) {
    Base::store(p, step, out);
    float sides[kUnits * kInputGates];
#pragma unroll
    for (int i = 0; i < kUnits * kInputGates; ++i)
      sides[i] = out.sides[i / kInputGates][i % kInputGates];
    index.store(index.real && !index.is_upper(p) && step < p.steps - 1,
                index.template in_own_layer<Element, kInputGates>(p, p.input_gradient, step),
                sides);
  }

  __device__ void pad(const Problem& p, int step) { store(p, step, Outputs{}); }
};

}  // namespace seqops::rnn

// One thread follows a vector of consecutive units, of one row of one layer, through time. This is
// all that a step does besides the GEMM: lengths, resets, the cell, and the traffic to global
// memory.
//
// Steps count in the order that the row takes them, so a row that runs backwards starts at its own
// last element, and every row is active for steps 0 to length - 1. Later steps fill its padding.
#pragma once

#include "device/math.cuh"
#include "rnn/kernels/cells.cuh"

namespace seqops::rnn {

// The problem, with all that `Config` says of it known to the compiler.
template <class Config>
__device__ inline Problem specialised(Problem p) {
  p.units = Config::kUnits, p.directions = Config::kDirections;
  if (!Config::kPadsUnits) p.padding_units = 0;
  if (!Config::kResets) p.resets = nullptr;
  if (!Config::kWritesGates) p.gates_out = p.h_prev = nullptr;
  if (!Config::kAnnounces) p.progress = {};
  if (Config::kAnnounces) __builtin_assume(p.progress.counters != nullptr);
  if (Config::kResets) __builtin_assume(p.resets != nullptr);
  if (Config::kWritesGates) __builtin_assume(p.gates_out != nullptr);
  return p;
}

__device__ inline int row_length(const Problem& p, int instance, int row) {
  return p.lengths ? min(max(p.lengths[int64_t(instance) * p.rows + row], 0), p.steps) : p.steps;
}

// The longest of some rows. All lanes of a warp must call this.
__device__ inline int longest_row(const Problem& p, int layer, int first_row, int rows) {
  int longest = p.lengths ? 0 : p.steps;
  const int end = p.lengths ? min(first_row + rows, p.rows) : 0;
#pragma unroll 1
  for (int row = first_row + threadIdx.x % 32; row < end; row += 32)
    longest = max(longest, row_length(p, layer / p.directions, row));
  return __reduce_max_sync(ptx::kAllLanes, longest);
}

// Vectors of the same units can be given one bias, and then share its registers.
template <int kUnits, int kBiases>
struct Bias {
  float of[kUnits][kBiases];
};

template <class Element, int kCount>
__device__ inline Pack<Element, kCount> packed(const float (&values)[kCount]) {
  return Pack<Element, kCount>::of(values);
}
template <class Element, int kCount>
__device__ inline Pack<Element, kCount> packed(const Pack<Element, kCount>& pack) {
  return pack;
}

// Where a vector's data lies. A vector outside the problem has length 0 and stores nothing.
class Indexer {
 public:
  __device__ Indexer(const Problem& p, int layer, int row, int unit, bool wanted)
      : real(wanted && row < p.rows && unit < p.units), unit_(real ? unit : 0) {
    const int instance = layer / p.directions;
    direction_ = layer % p.directions;
    row_ = int64_t(instance) * p.rows + (real ? row : 0);
    origin_ = ptx::kept((row_ * p.steps * p.directions + direction_) * p.units + unit_);
    length = ptx::kept(real ? row_length(p, instance, row) : 0);
    backwards_ = p.reverse || direction_ == 1;
    mirror_ = ptx::kept(backwards_ ? length - 1 : -1);
  }

  __device__ uint32_t time(int step) const { return step <= mirror_ ? mirror_ - step : step; }

  __device__ bool is_active(const Problem&, int step) const { return uint32_t(step) < length; }

  // Whether the vector's unit `u` only rounds H up: see `padding_units`.
  __device__ bool is_padding(const Problem& p, int u) const {
    return unit_ + u >= p.units - p.padding_units;
  }

  // The vector's part of an array [G, B, T, D, H, kCount].
  template <class Element, int kCount = 1>
  __device__ Element* at(const Problem& p, const void* array, int step) const {
    const int64_t index = origin_ + uint64_t(time(step)) * uint32_t(p.directions * p.units);
    return static_cast<Element*>(const_cast<void*>(array)) + index * kCount;
  }
  // `values` are floats, or a Pack. Rounding them outside this branch would take more registers.
  template <class Element>
  __device__ static void store(bool wanted, Element* to, const auto& values) {
    if (wanted) packed<Element>(values).store(to);
  }
  // The offset into an array [G, B, D, count, H].
  __device__ int64_t in_state(const Problem& p, int count = 1) const {
    return (row_ * p.directions + direction_) * (count * p.units) + unit_;
  }

  // Whether the state is zeroed on its way from `step` to the next. Step -1 is the initial state.
  // Not a bool, so that nothing waits for the load here.
  __device__ uint32_t cut_after(const Problem& p, int step) const {
    const uint32_t t = backwards_ ? mirror_ - step : step + 1;
    return p.resets && t < length ? p.resets[row_ * p.steps + t] : 0;
  }

  template <int kBiases, int kUnits>
  __device__ void load_bias(const Problem& p, int layer, Bias<kUnits, kBiases>& bias) const {
#pragma unroll
    for (int b = 0; b < kBiases; ++b) {
      float values[kUnits] = {};
      if (p.bias) load_into(values, p.bias + (int64_t(layer) * kBiases + b) * p.units + unit_);
#pragma unroll
      for (int u = 0; u < kUnits; ++u) bias.of[u][b] = values[u];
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

 protected:
  int unit_, direction_;
  int mirror_;  // steps up to this one run against time
  int64_t row_, origin_;
  bool backwards_;
};

// A step is `fetch` (early, to hide its latency), `advance`, and `store`.
template <class Math, class Cell, int kUnits, class Index = Indexer>
class ForwardUnits {
 public:
  using Element = typename Math::Element;
  static constexpr int kGates = Cell::kGates;
  using Packed = Pack<Element, kUnits>;
  using Gates = Pack<Element, kUnits * kGates>;

  struct Fetched {
    Gates gates;
    uint32_t cut;
  };
  struct Outputs {
    float gates[kUnits * kGates], extra[kUnits], h_prev[kUnits], y[kUnits];
  };

  __device__ ForwardUnits(const Problem& p, int layer, int row, int unit, bool wanted = true)
      : index(p, layer, row, unit, wanted) {
    index.load_bias(p, layer, bias);
  }

  // From the initial state, or else from one that `finish` left.
  __device__ void start(const Problem& p, bool initial = true) {
    const bool cut = initial && index.cut_after(p, -1);
    index.load_state(p,
                     cut       ? nullptr
                     : initial ? p.h_in
                               : p.h_out,
                     cut       ? nullptr
                     : initial ? p.c_in
                               : p.c_out,
                     state_);
  }
  __device__ void finish(const Problem& p) const { index.store_state(p, state_); }
  __device__ State& carried(int unit) { return state_[unit]; }

  __device__ void prefetch(const Problem& p, int step) const {
    ptx::prefetch_to_l2(index.template at<Element, kGates>(p, p.gates_in, step));
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    return {Gates::load(index.template at<Element, kGates>(p, p.gates_in, step)),
            index.cut_after(p, step)};
  }

  // The h that the next step's GEMM reads.
  __device__ void read_h(float (&h)[kUnits]) const {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) h[u] = state_[u].h;
  }

  __device__ Outputs advance(const Problem& p, int step, const Fetched& in,
                             const float (&product)[kUnits * kGates]) {
    float x[kUnits * kGates];
    in.gates.unpack(x);
    return advance(p, step, x, in.cut, product);
  }

  // In the padding, what XLA reads is zero. The kernels never use the rest there.
  __device__ void store(const Problem& p, int step, const Outputs& out) const {
    write(p, p.y, step, step < index.length ? Packed::of(out.y) : Packed{});
    save(p, step, out);
  }

  __device__ void pad(const Problem& p, int step) const {
    write(p, p.y, step, Packed{});
    if (p.h_prev) write(p, p.h_prev, step, Packed{});
  }

  Index index;
  Bias<kUnits, Cell::kBiases> bias;

 protected:
  __device__ Outputs advance(const Problem& p, int step, const float* x, bool cut,
                             const float* product) {
    const bool active = index.is_active(p, step);
    Outputs out;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State next = state_[u];
      const auto saved =
          Cell::forward(p.clip, x + u * kGates, product + u * kGates, bias.of[u], next);
#pragma unroll
      for (int g = 0; g < kGates; ++g) out.gates[u * kGates + g] = saved.gates[g];
      out.extra[u] = saved.extra, out.h_prev[u] = state_[u].h, out.y[u] = next.h;
      const State otherwise = active ? State{} : state_[u];
      if constexpr (Cell::kUnbounded) next.h = index.is_padding(p, u) ? 0.f : next.h;
      state_[u] = active && !cut ? next : otherwise;
    }
    return out;
  }

  __device__ void save(const Problem& p, int step, const Outputs& out) const {
    if (!p.gates_out) return;
    write(p, p.h_prev, step, step < index.length ? Packed::of(out.h_prev) : Packed{});
    if (Cell::kHasExtra) write(p, p.extra_out, step, out.extra);
    write<kGates>(p, p.gates_out, step, out.gates);
  }

  template <int kCount = 1>
  __device__ void write(const Problem& p, void* array, int step, const auto& values) const {
    index.store(index.real, index.template at<Element, kCount>(p, array, step), values);
  }

 private:
  State state_[kUnits];
};

// A step is `fetch`, `prepare`, `absorb` (the GEMM of the step after), `backward_step`, and
// `store`.
template <class Math, class Cell, int kUnits, class Index = Indexer>
class BackwardUnits {
 public:
  using Element = typename Math::Element;
  static constexpr int kGates = Cell::kGates, kBiases = Cell::kBiases;
  using Packed = Pack<Element, kUnits>;
  using Gates = Pack<Element, kUnits * kGates>;

  struct Fetched {
    Gates gates;
    Packed extra, h_prev, y;
    uint32_t cut;
  };
  struct Prepared {
    typename Cell::Jacobian jacobian[kUnits];
    float y[kUnits];
    bool cut;
  };
  struct Outputs {
    float sides[kUnits][kBiases];
    // What a gate gives to the GEMM for the step before.
    __device__ float hidden_side(int unit, int gate) const {
      return sides[unit][Cell::hidden_side(gate)];
    }
  };

  __device__ BackwardUnits(const Problem& p, int layer, int row, int unit, bool wanted = true)
      : index(p, layer, row, unit, wanted) {
    index.load_bias(p, layer, bias);
  }

  // From the final state's gradient, or else from one that `suspend` left.
  __device__ void start(const Problem& p, bool final = true) {
    index.load_state(p, final ? p.h_in : p.h_out, final ? p.c_in : p.c_out, gradient_);
  }
  __device__ void suspend(const Problem& p) const { index.store_state(p, gradient_); }
  __device__ State& carried(int unit) { return gradient_[unit]; }

  __device__ void finish(const Problem& p) {
    if (index.cut_after(p, -1)) {
#pragma unroll
      for (State& d : gradient_) d = {};
    }
    suspend(p);
  }

  // The bias gradient holds what `store` has been given, and what was taken over from another
  // vector.
  __device__ void take_bias_gradient(const BackwardUnits& other) {
#pragma unroll
    for (int i = 0; i < kBiases * kUnits; ++i)
      bias_gradient_[i / kUnits][i % kUnits] += other.bias_gradient_[i / kUnits][i % kUnits];
  }

  __device__ void store_bias_gradient(const Problem& p, bool adding = false) {
    if (!index.real) return;
    float* to = p.bias_gradient + index.in_state(p, kBiases);
#pragma unroll
    for (int b = 0; adding && b < kBiases; ++b) {
      const auto before = Pack<float, kUnits>::load(to + b * p.units);
#pragma unroll
      for (int u = 0; u < kUnits; ++u) bias_gradient_[b][u] += before[u];
    }
#pragma unroll
    for (int b = 0; b < kBiases; ++b) store_as(to + b * p.units, bias_gradient_[b]);
  }

  __device__ void prefetch(const Problem& p, int step) const {
    prefetch_saved(p, step);
    ptx::prefetch_to_l2(index.template at<Element>(p, p.y, step));
  }

  __device__ Fetched fetch(const Problem& p, int step) const {
    Fetched in = fetch_saved(p, step);
    in.y = Packed::load(index.template at<Element>(p, p.y, step));
    return in;
  }

  __device__ Prepared prepare(const Problem& p, const Fetched& in) const {
    Prepared ready;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Saved<kGates> saved;
#pragma unroll
      for (int g = 0; g < kGates; ++g) saved.gates[g] = in.gates[u * kGates + g];
      saved.extra = in.extra[u];
      ready.jacobian[u] = Cell::jacobian(p.clip, saved, in.h_prev[u], bias.of[u]);
      ptx::compute_now(ready.jacobian[u]);
    }
    in.y.unpack(ready.y);
    ptx::compute_now(ready.y);
    ready.cut = in.cut;
    return ready;
  }

  __device__ void absorb(const float (&product)[kUnits]) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) gradient_[u].h += product[u];
  }

  // Step -1 changes nothing.
  __device__ Outputs backward_step(const Problem& p, int step, const Prepared& ready) {
    const bool active = index.is_active(p, step);
    Outputs out;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State d = ready.cut ? State{} : gradient_[u];
      d.h += ready.y[u];
      Cell::backward(ready.jacobian[u], d, out.sides[u]);
      gradient_[u] = active ? d : gradient_[u];
#pragma unroll
      for (float& side : out.sides[u]) side = active ? side : 0.f;
      if constexpr (Cell::kUnbounded) {
        if (index.is_padding(p, u)) out.sides[u][0] = 0.f;
      }
    }
    return out;
  }

  __device__ void store(const Problem& p, int step, const Outputs& out) {
    float gates[kUnits * kGates], extra[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
#pragma unroll
      for (int b = 0; b < kBiases; ++b) {
        bias_gradient_[b][u] += out.sides[u][b];
        (b < kGates ? gates[u * kGates + b] : extra[u]) = out.sides[u][b];
      }
    }
    index.store(index.real, index.template at<Element, kGates>(p, p.gates_out, step), gates);
    if constexpr (kBiases > kGates)
      index.store(index.real, index.template at<Element>(p, p.extra_out, step), extra);
  }

  __device__ void pad(const Problem& p, int step) { store(p, step, Outputs{}); }

  Index index;
  Bias<kUnits, kBiases> bias;

 protected:
  __device__ void prefetch_saved(const Problem& p, int step) const {
    ptx::prefetch_to_l2(index.template at<Element, kGates>(p, p.gates_in, step));
    if (Cell::kHasExtra) ptx::prefetch_to_l2(index.template at<Element>(p, p.extra_in, step));
    if (Cell::kReadsHPrev) ptx::prefetch_to_l2(index.template at<Element>(p, p.h_prev, step));
  }

  __device__ Fetched fetch_saved(const Problem& p, int step) const {
    Fetched in{Gates::load(index.template at<Element, kGates>(p, p.gates_in, step))};
    if (Cell::kHasExtra) in.extra = Packed::load(index.template at<Element>(p, p.extra_in, step));
    if (Cell::kReadsHPrev) in.h_prev = Packed::load(index.template at<Element>(p, p.h_prev, step));
    in.cut = index.cut_after(p, step);
    return in;
  }

 private:
  float bias_gradient_[kBiases][kUnits] = {};
  State gradient_[kUnits];
};

}  // namespace seqops::rnn

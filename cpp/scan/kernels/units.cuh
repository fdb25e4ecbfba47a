// One thread runs a generated cell for a vector of consecutive units, of one head of one row. This
// is its traffic to global memory.
#pragma once

#include "device/for_each_index.cuh"
#include "device/pack.cuh"
#include "scan/kernels/arguments.h"
#include "scan/kernels/cell.cuh"

namespace seqops::scan {

template <Type kType>
using ElementOf =
    std::conditional_t<kType == Type::kFloat32, float,
                       std::conditional_t<kType == Type::kFloat16, Float16, Bfloat16>>;

// `Config` gives the `Cell`, its heads as `kDirections`, and H as `kUnits`, which kCount divides.
// If kStride gives the heads of all rows, negative in reverse, then later steps' addresses are
// constant offsets.
template <class Config, int kCount, int64_t kStride = 0>
class Units {
  using Cell = typename Config::Cell;
  static constexpr int kUnits = Config::kUnits, kHeads = Config::kDirections;

  template <Type kType, bool kPerUnit>
  using PackOf = Pack<ElementOf<kType>, kPerUnit ? kCount : 1>;

 public:
  // A step's inputs as raw words, so that nothing waits for a load until `prepare`.
  struct Fetched {
    uint32_t words[Cell::kLoads ? Cell::kLoads : 1][kCount];
  };
  struct Step {
    Registers<Cell> of[kCount];
  };

  // A vector that is not `real` reads the first one's data, and writes nothing.
  __device__ Units(const Arrays& arrays, int64_t row, int head, int unit, bool real, int chunk,
                   int first_step, int steps)
      : real(real), steps(steps), arrays_(arrays), unit_(real ? unit : 0), chunk_(chunk) {
    place_ = real ? (arrays.first_row + row) * kHeads + head : 0;
    stride_ = kStride ? kStride : arrays.all_rows * (arrays.reverse ? -kHeads : kHeads);
    first_ = place_ + (stride_ < 0 ? first_step + 1 - arrays.steps : first_step) * stride_;
  }

  __device__ Step with_constants() const {
    Step step{};
#pragma unroll
    for (int i = 0; i != Cell::kConstants * kCount; ++i) {
      step.of[i % kCount].constants[i / kCount] =
          arrays_.constants[(place_ * Cell::kConstants + i / kCount) * kUnits + unit_ + i % kCount];
    }
    return step;
  }

  __device__ Step start() const {
    Step step = with_constants();
#pragma unroll
    for (int i = 0; i != Cell::kStates * kCount; ++i)
      step.of[i % kCount].state[i / kCount] =
          arrays_.first_state[in_state(i / kCount) + i % kCount];
    return step;
  }

  __device__ static void pass_state(const Step& from, Step& to) {
#pragma unroll
    for (int i = 0; i != Cell::kStates * kCount; ++i)
      to.of[i % kCount].state[i / kCount] = from.of[i % kCount].state[i / kCount];
  }

  __device__ void finish(const Step& step) const {
    if (!real) return;
#pragma unroll
    for (int i = 0; i != Cell::kStates * kCount; ++i) {
      arrays_.last_state[in_state(i / kCount) + i % kCount] = step.of[i % kCount].state[i / kCount];
    }
  }

  // Steps beyond the last read that one again.
  __device__ void prefetch(int step) const {
    const int64_t position = position_at(min(step, steps - 1));
    for_each_index<Cell::kLoads>([&]<int kI>(Index<kI>) {
      constexpr Column kColumn = Cell::load(kI);
      ptx::prefetch_to_l2(address(kColumn, 0, position));
    });
  }

  __device__ Fetched fetch(int step) const { return fetch_within(min(step, steps - 1)); }

  __device__ Fetched fetch_within(int64_t step) const {
    const int64_t position = position_at(step);
    Fetched in{};
    for_each_index<Cell::kLoads>([&]<int kI>(Index<kI>) {
      constexpr Column kColumn = Cell::load(kI);
      const auto pack = PackOf<kColumn.type, kColumn.per_unit>::load(address(kColumn, 0, position));
#pragma unroll
      for (int w = 0; w < pack.kWords; ++w) in.words[kI][w] = pack.words[w];
    });
    return in;
  }

  __device__ __forceinline__ static void prepare(Step& step, const Fetched& in) {
    for_each_index<Cell::kLoads>([&]<int kI>(Index<kI>) {
      constexpr Column kColumn = Cell::load(kI);
      PackOf<kColumn.type, kColumn.per_unit> pack;
#pragma unroll
      for (int w = 0; w < pack.kWords; ++w) pack.words[w] = in.words[kI][w];
#pragma unroll
      for (int u = 0; u < kCount; ++u) step.of[u].loaded[kI] = pack[kColumn.per_unit ? u : 0];
    });
    run<kPrepare>(step);
  }

  template <int kPhase>
  __device__ __forceinline__ static void run(Step& step) {
#pragma unroll
    for (int u = 0; u < kCount; ++u) Cell::template run<kPhase>(step.of[u]);
  }

  // Writes the values that became known in that phase.
  template <int kPhase>
  __device__ __forceinline__ void store(const Step& step, int64_t index, bool wanted = true) const {
    const int64_t position = position_at(index);
    for_each_index<Cell::kStores>([&]<int kI>(Index<kI>) {
      constexpr Column kColumn = Cell::store(kI);
      if constexpr (kColumn.phase == kPhase) {
        float values[kCount];
#pragma unroll
        for (int u = 0; u < kCount; ++u) values[u] = step.of[u].stored[kI];
        const auto pack = PackOf<kColumn.type, kColumn.per_unit>::of(values);
        if (wanted && real && (kColumn.per_unit || unit_ == 0))
          pack.store(address(kColumn, Config::kLoadedArrays, position));
      }
    });
  }

  const bool real;
  const int steps;  // of its chunk, from whose start they count

 private:
  __device__ int64_t in_state(int index) const {
    return ((place_ * arrays_.chunks + chunk_) * Cell::kStates + index) * kUnits + unit_;
  }

  __device__ int64_t position_at(int64_t step) const { return first_ + step * stride_; }

  __device__ __forceinline__ void* address(Column column, int first_array, int64_t position) const {
    const int size = column.type == Type::kFloat32 ? 4 : 2;
    const int lane_bytes = size * (column.per_unit ? kUnits : 1);
    char* own = static_cast<char*>(arrays_.sequences[first_array + column.array]) +
                (column.per_unit ? unit_ * size : 0);
    return own + position * (int64_t(column.lanes) * lane_bytes) +
           int64_t(column.lane) * lane_bytes;
  }

  const Arrays& arrays_;
  const int unit_, chunk_;
  // These count the heads of all rows: the vector's own, that at the first step, and a step's.
  int64_t place_, first_, stride_;
};

}  // namespace seqops::scan

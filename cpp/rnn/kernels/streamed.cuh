// The recurrence for weights that fit nowhere on chip, or for very many rows. One cooperative
// launch takes all steps. Between steps the state waits in the results, so a block can serve any
// number of tiles.
#pragma once

#include "rnn/kernels/pair.cuh"
#include "rnn/kernels/streamed_ring.cuh"

namespace seqops::rnn {

constexpr int kTileRegisters = 232, kFillerRegisters = 40;

// How many vectors of units a thread has the registers to keep in flight.
template <class Math>
constexpr int kAtOnce = kArchitecture.has_wgmma() && !Math::kExact ? 4 : 1;

// Calls `use` with an array of `make(0)`, `make(1)` and so on, which need no default constructor.
template <int kCount, int... kIndices, class Make, class Use>
__device__ void with_array(Make make, Use use) {
  if constexpr (sizeof...(kIndices) < kCount) {
    with_array<kCount, kIndices..., sizeof...(kIndices)>(make, use);
  } else {
    decltype(make(0)) array[] = {make(kIndices)...};
    use(array);
  }
}

// Raises a counter once all the tile's threads have written their part.
__device__ void announce(uint32_t* counter) {
  ptx::bar_sync(1, kTileThreads);
  if (threadIdx.x == 0) ptx::raise_counter(counter);
}

template <class Math>
__device__ void store_operand(const StreamedTile& tile, int round, int row, int k,
                              const float (&values)[kUnitsPerThread]) {
  as_operand<Math>(values).store(
      tile.operand(round) + place_in_stages(row, k * sizeof(typename Math::Element), tile.p.rows));
}

// A thread has the sums of four vectors: two runs of units in each of two rows. Round -1 only
// publishes the initial state.
template <class Math, class Cell>
struct Forward {
  using Units = ForwardUnits<Math, Cell, kUnitsPerThread>;
  using Gemm = Ring<Math, streamed_columns(Cell::kGates, false)>;
  static constexpr int kRun = kUnitsPerThread * Cell::kGates, kBatch = kAtOnce<Math>;

  __device__ static void run(Gemm& ring, const StreamedTile& tile, int round) {
    const Problem& p = tile.p;
    const auto row = [&](int i) {
      return tile.first_row() + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + i % 2 * 8;
    };
    const auto unit = [&](int i) {
      return tile.column_tile * kStreamedForwardUnits +
             (i / 2 * 4 + int(threadIdx.x % 4)) * kUnitsPerThread;
    };
    const auto publish = [&](const Units& own, int i) {
      float h[kUnitsPerThread];
      own.read_h(h);
      if (own.index.real) store_operand<Math>(tile, round + 1, row(i), unit(i), h);
    };
    if (round < 0) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        Units own(p, tile.layer, row(i), unit(i));
        own.start(p);
        publish(own, i);
        own.finish(p);
      }
      return announce(tile.counter(0));
    }

    typename Gemm::Accumulators accumulators;
    if constexpr (kBatch == 1) ring.multiply(accumulators, tile);
#pragma unroll
    for (int first = 0; first < 4; first += kBatch) {
      with_array<kBatch>(
          [&](int i) { return Units(p, tile.layer, row(first + i), unit(first + i)); },
          [&](Units(&owned)[kBatch]) {
            typename Units::Fetched in[kBatch];
            typename Units::Outputs out[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              if (i % 2) owned[i].bias = owned[i & ~1].bias;
              owned[i].start(p, false);
              in[i] = owned[i].fetch(p, round);
            }
            if constexpr (kBatch > 1) ring.multiply(accumulators, tile);
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              float product[kRun];
#pragma unroll
              for (int j = 0; j < kRun; ++j)
                product[j] =
                    accumulators
                        .acc[0][((first + i) / 2 * kRun + j) / 2][(first + i) % 2 * 2 + j % 2];
              out[i] = owned[i].advance(p, round, in[i], product);
              publish(owned[i], first + i);
            }
            // What no other tile waits for comes last.
            if (first + kBatch == 4) announce(tile.counter(0));
#pragma unroll
            for (int i = 0; i < kBatch; ++i) owned[i].store(p, round, out[i]), owned[i].finish(p);
          });
    }
  }
};

// The splits of a tile swap their sums through the workspace, and share out its rows. A round takes
// in the GEMM of one step and goes back through the step before. Round -1 has no GEMM, and
// the last round no step.
template <class Math, class Cell>
struct Backward {
  using Element = typename Math::Element;
  using Units = BackwardUnits<Math, Cell, kUnitsPerThread>;
  using Gemm = Ring<Math, streamed_columns(Cell::kGates, true)>;
  static constexpr int kBatch = kAtOnce<Math>;
  static constexpr int kWarps = kTileThreads / 32;

  __device__ static Element* sums_of(const StreamedTile& tile, int split, int row) {
    const Problem& p = tile.p;
    return reinterpret_cast<Element*>(p.workspace + tile.plan.sums_start) +
           ((int64_t(tile.layer) * tile.plan.splits + split) * p.rows + row) * p.units;
  }

  __device__ static void multiply(Gemm& ring, const StreamedTile& tile) {
    typename Gemm::Accumulators accumulators;
    ring.multiply(accumulators, tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = tile.first_row() + accumulators.first_m + threadIdx.x % 32 / 4 + i % 2 * 8;
      const int unit =
          tile.column_tile * kStreamedTile + (i / 2 * 4 + threadIdx.x % 4) * kBackwardRun;
      float values[kBackwardRun];
#pragma unroll
      for (int j = 0; j < kBackwardRun; ++j)
        values[j] = accumulators.acc[0][(i / 2 * kBackwardRun + j) / 2][i % 2 * 2 + j % 2];
      if (row < tile.p.rows && unit < tile.p.units)
        store_as(sums_of(tile, tile.split, row) + unit, values);
    }
    announce(tile.counter(1 + tile.column_tile));
  }

  // Adds the sums of all splits to the vectors, in a fixed order.
  template <class Rows>
  __device__ static void absorb(const StreamedTile& tile, Units (&owned)[kBatch], Rows row,
                                int unit) {
    constexpr int kSplitsAtOnce = 8 / sizeof(Element);
#pragma unroll 1
    for (int first = 0; first < tile.plan.splits; first += kSplitsAtOnce) {
      typename Units::Packed parts[kBatch * kSplitsAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kSplitsAtOnce; ++i) {
        if (owned[i % kBatch].index.real && first + i / kBatch < tile.plan.splits)
          parts[i] = Units::Packed::load(sums_of(tile, first + i / kBatch, row(i % kBatch)) + unit);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kSplitsAtOnce; ++i) {
        float product[kUnitsPerThread];
        parts[i].unpack(product);
        owned[i % kBatch].absorb(product);
      }
    }
  }

  __device__ static void run(Gemm& ring, const StreamedTile& tile, int round) {
    const Problem& p = tile.p;
    const int step = p.steps - 2 - round, apart = kWarps * tile.plan.splits;
    const int unit = tile.column_tile * kStreamedTile + threadIdx.x % 32 * kUnitsPerThread;
#pragma unroll 1
    for (int first = 0; first < tile.rows(); first += kBatch * apart) {
      const auto line = [&](int i) {
        return first + i * apart + tile.split * kWarps + int(threadIdx.x / 32);
      };
      const auto row = [&](int i) { return tile.first_row() + line(i); };
      with_array<kBatch>(
          [&](int i) { return Units(p, tile.layer, row(i), unit, line(i) < kStreamedTile); },
          [&](Units(&owned)[kBatch]) {
            typename Units::Fetched in[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) in[i] = owned[i].fetch(p, max(step, 0));
            if (round >= 0 && first == 0) multiply(ring, tile);
            // Loaded only now, these need no registers during the GEMM.
            owned[0].index.load_bias(p, tile.layer, owned[0].bias);
#pragma unroll
            for (Units& own : owned) {
              own.bias = owned[0].bias;
              own.start(p, round < 0);
            }
            if (round >= 0) {
              if (threadIdx.x % 32 == 0 && first == 0)
                ptx::await_counter(tile.counter(1 + tile.column_tile),
                                   (round + 1u) * tile.plan.splits);
              __syncwarp();
              absorb(tile, owned, row, unit);
            }
            if (step < 0) {
#pragma unroll
              for (Units& own : owned) own.finish(p);
              return;
            }

#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              if (!owned[i].index.real) break;
              const auto out = owned[i].backward_step(p, step, owned[i].prepare(p, in[i]));
#pragma unroll
              for (int g = 0; g < Cell::kGates; ++g) {
                float sides[kUnitsPerThread];
#pragma unroll
                for (int u = 0; u < kUnitsPerThread; ++u) sides[u] = out.hidden_side(u, g);
                store_operand<Math>(tile, round + 1, row(i), g * p.units + unit, sides);
              }
              owned[i].store(p, step, out);
              if (i > 0) owned[0].take_bias_gradient(owned[i]);
            }
            if (first + kBatch * apart >= tile.rows()) announce(tile.counter(0));
#pragma unroll
            for (Units& own : owned) own.suspend(p);
            owned[0].store_bias_gradient(p, true);
          });
    }
  }
};

template <class Pass>
__global__ __launch_bounds__(kStreamedThreads, 1) void streamed_recurrence(
    const __grid_constant__ StreamedArguments arguments) {
  typename Pass::Gemm ring(arguments.plan);
  const int filler = ptx::uniform(threadIdx.x / 32) - kTileThreads / 32;
  if (filler >= 0) {
    ptx::setmaxnreg_dec<kFillerRegisters>();
    if (filler < 2) ring.fill(arguments, filler == 0);
  } else {
    ptx::setmaxnreg_inc<kTileRegisters>();
    for (int round = -1; round < arguments.problem.steps; ++round) {
      for (uint32_t index = blockIdx.x; index < arguments.plan.tiles; index += gridDim.x)
        Pass::run(ring, StreamedTile(arguments, index), round);
    }
  }
}

}  // namespace seqops::rnn

// The recurrence for weights that fit nowhere on chip, or for very many rows. One cooperative
// launch takes all steps. Between steps the state waits in the results, so a block can serve any
// number of tiles.
#include "rnn/launchers.h"
#include "rnn/strand.cuh"
#include "rnn/streamed_ring.cuh"

namespace seqops::rnn {
namespace {

constexpr int kStrand = 4, kBackwardRun = 8;
// The filling warps make up a third warpgroup, which gives its registers to the other two.
constexpr int kThreads = kTileThreads + 128, kTileRegisters = 232, kFillerRegisters = 40;

// How many strands a thread has the registers to keep in flight.
template <class Math>
constexpr int kAtOnce = ptx::kHasWgmma && !Math::kExact ? 4 : 1;

// Writes the weights as stages. A block moves 32 x 32 weights of one gate, and forward transposes
// them.
template <class Math>
__global__ void lay_out_weights(const __grid_constant__ StreamedArguments arguments) {
  using Element = typename Math::Element;
  const Problem& p = arguments.problem;
  const StreamedPlan& plan = arguments.plan;
  __shared__ float square[32][33];
  Digits digits{blockIdx.x};
  const int unit = 32 * digits.take(ceil_div(p.units, 32)), gate = digits.take(p.gates());
  const int source = 32 * digits.take(ceil_div(p.units, 32));
  const int64_t layer = digits.rest;
  const int line = threadIdx.x / 8, along = threadIdx.x % 8 * 4;
  float values[4] = {};
  const auto store = [&](int column, int depth, int run) {
    const int64_t tile = layer * plan.column_tiles + column / plan.columns;
    as_operand<Math>(values).store(p.workspace + tile * plan.stages * plan.columns * kLineBytes +
                                   place_in_stages(product_column(column % plan.columns, run),
                                                   depth * sizeof(Element), plan.columns));
  };

  if (source + line < p.units && unit + along < p.units) {
    load_into(values, static_cast<const Element*>(p.weights) +
                          ((layer * p.units + source + line) * p.gates() + gate) * p.units + unit +
                          along);
    if (p.backward) store(source + line, gate * p.units + unit + along, kBackwardRun);
  }
  if (p.backward) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) square[along + i][line] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = square[line][along + i];
  if (unit + line < p.units && source + along < p.units)
    store((unit + line) * p.gates() + gate, source + along, kStrand * p.gates());
}

// Calls `use` with an array of `make(0)`, `make(1)` and so on, which need no default constructor.
template <int kCount, class Make, class Use>
__device__ void with_array(Make make, Use use) {
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    decltype(make(0)) array[] = {make(kIndices)...};
    use(array);
  }(std::make_integer_sequence<int, kCount>{});
}

// Raises a counter once all the tile's threads have written their part.
__device__ void announce(uint32_t* counter) {
  ptx::bar_sync(1, kTileThreads);
  if (threadIdx.x == 0) ptx::raise_counter(counter);
}

template <class Math>
__device__ void store_operand(const StreamedTile& tile, int round, int row, int depth,
                              const float (&values)[kStrand]) {
  as_operand<Math>(values).store(
      tile.operand(round) +
      place_in_stages(row, depth * sizeof(typename Math::Element), tile.p.rows));
}

// A thread has the sums of four strands: two runs of units in each of two rows. Round -1 only
// publishes the initial state.
template <class Math, class Cell>
struct Forward {
  using Strand = ForwardStrand<Math, Cell, kStrand>;
  using Product = Ring<Math, streamed_columns(Cell::kGates, false)>;
  static constexpr int kRun = kStrand * Cell::kGates, kBatch = kAtOnce<Math>;

  __device__ static void run(Product& ring, const StreamedTile& tile, int round) {
    const Problem& p = tile.p;
    const auto row = [&](int i) {
      return tile.first_row() + int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + i % 2 * 8;
    };
    const auto unit = [&](int i) {
      return tile.column_tile * kStreamedForwardUnits +
             (i / 2 * 4 + int(threadIdx.x % 4)) * kStrand;
    };
    const auto publish = [&](const Strand& strand, int i) {
      float h[kStrand];
      strand.read_h(h);
      if (strand.track.real) store_operand<Math>(tile, round + 1, row(i), unit(i), h);
    };
    if (round < 0) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        Strand strand(p, tile.layer, row(i), unit(i));
        strand.start(p);
        publish(strand, i);
        strand.finish(p);
      }
      return announce(tile.counter(0));
    }

    typename Product::Sums sums;
    if constexpr (kBatch == 1) ring.multiply(sums, tile);
#pragma unroll
    for (int first = 0; first < 4; first += kBatch) {
      with_array<kBatch>(
          [&](int i) { return Strand(p, tile.layer, row(first + i), unit(first + i)); },
          [&](Strand(&strands)[kBatch]) {
            typename Strand::Fetched in[kBatch];
            typename Strand::Outputs out[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              if (i % 2) strands[i].bias = strands[i & ~1].bias;
              strands[i].resume(p);
              in[i] = strands[i].fetch(p, round);
            }
            if constexpr (kBatch > 1) ring.multiply(sums, tile);
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              float product[kRun];
#pragma unroll
              for (int j = 0; j < kRun; ++j)
                product[j] =
                    sums.sum[0][((first + i) / 2 * kRun + j) / 2][(first + i) % 2 * 2 + j % 2];
              out[i] = strands[i].advance(p, round, in[i], product);
              publish(strands[i], first + i);
            }
            // What no other tile waits for comes last.
            if (first + kBatch == 4) announce(tile.counter(0));
#pragma unroll
            for (int i = 0; i < kBatch; ++i)
              strands[i].store(p, round, out[i]), strands[i].finish(p);
          });
    }
  }
};

// The slices of a tile swap their sums through the workspace, and share out its rows. A round takes
// in the product of one step and goes back through the step before. Round -1 has no product, and
// the last round no step.
template <class Math, class Cell>
struct Backward {
  using Element = typename Math::Element;
  using Strand = BackwardStrand<Math, Cell, kStrand>;
  using Product = Ring<Math, streamed_columns(Cell::kGates, true)>;
  static constexpr int kBatch = kAtOnce<Math>;
  static constexpr int kWarps = kTileThreads / 32;

  __device__ static Element* sums_of(const StreamedTile& tile, int slice, int row) {
    const Problem& p = tile.p;
    return reinterpret_cast<Element*>(p.workspace + tile.plan.sums_start) +
           ((int64_t(tile.layer) * tile.plan.slices + slice) * p.rows + row) * p.units;
  }

  __device__ static void multiply(Product& ring, const StreamedTile& tile) {
    typename Product::Sums sums;
    ring.multiply(sums, tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = tile.first_row() + sums.first_m + threadIdx.x % 32 / 4 + i % 2 * 8;
      const int unit =
          tile.column_tile * kStreamedTile + (i / 2 * 4 + threadIdx.x % 4) * kBackwardRun;
      float values[kBackwardRun];
#pragma unroll
      for (int j = 0; j < kBackwardRun; ++j)
        values[j] = sums.sum[0][(i / 2 * kBackwardRun + j) / 2][i % 2 * 2 + j % 2];
      if (row < tile.p.rows && unit < tile.p.units)
        store_as(sums_of(tile, tile.slice, row) + unit, values);
    }
    announce(tile.counter(1 + tile.column_tile));
  }

  // Adds the sums of all slices to the strands, in a fixed order.
  template <class Rows>
  __device__ static void absorb(const StreamedTile& tile, Strand (&strands)[kBatch], Rows row,
                                int unit) {
    constexpr int kSlicesAtOnce = 8 / sizeof(Element);
#pragma unroll 1
    for (int first = 0; first < tile.plan.slices; first += kSlicesAtOnce) {
      typename Strand::Packed parts[kBatch * kSlicesAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kSlicesAtOnce; ++i) {
        if (strands[i % kBatch].track.real && first + i / kBatch < tile.plan.slices)
          parts[i] =
              Strand::Packed::load(sums_of(tile, first + i / kBatch, row(i % kBatch)) + unit);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kSlicesAtOnce; ++i) {
        float product[kStrand];
        parts[i].unpack(product);
        strands[i % kBatch].absorb(product);
      }
    }
  }

  __device__ static void run(Product& ring, const StreamedTile& tile, int round) {
    const Problem& p = tile.p;
    const int step = p.steps - 2 - round, apart = kWarps * tile.plan.slices;
    const int unit = tile.column_tile * kStreamedTile + threadIdx.x % 32 * kStrand;
#pragma unroll 1
    for (int first = 0; first < tile.rows(); first += kBatch * apart) {
      const auto line = [&](int i) {
        return first + i * apart + tile.slice * kWarps + int(threadIdx.x / 32);
      };
      const auto row = [&](int i) { return tile.first_row() + line(i); };
      with_array<kBatch>(
          [&](int i) { return Strand(p, tile.layer, row(i), unit, line(i) < kStreamedTile); },
          [&](Strand(&strands)[kBatch]) {
            typename Strand::Fetched in[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) in[i] = strands[i].fetch(p, max(step, 0));
            if (round >= 0 && first == 0) multiply(ring, tile);
            // Loaded only now, these need no registers during the product.
            strands[0].track.load_bias(p, tile.layer, strands[0].bias);
#pragma unroll
            for (Strand& strand : strands) {
              strand.bias = strands[0].bias;
              round < 0 ? strand.start(p) : strand.resume(p);
            }
            if (round >= 0) {
              if (threadIdx.x % 32 == 0 && first == 0)
                ptx::await_counter(tile.counter(1 + tile.column_tile),
                                   (round + 1u) * tile.plan.slices);
              __syncwarp();
              absorb(tile, strands, row, unit);
            }
            if (step < 0) {
#pragma unroll
              for (Strand& strand : strands) strand.finish(p);
              return;
            }

#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              if (!strands[i].track.real) break;
              const auto out = strands[i].backward_step(p, step, strands[i].prepare(p, in[i]));
#pragma unroll
              for (int g = 0; g < Cell::kGates; ++g) {
                float sides[kStrand];
#pragma unroll
                for (int u = 0; u < kStrand; ++u) sides[u] = out.hidden_side(u, g);
                store_operand<Math>(tile, round + 1, row(i), g * p.units + unit, sides);
              }
              strands[i].store(p, step, out);
              if (i > 0) strands[0].take_bias_gradient(strands[i]);
            }
            if (first + kBatch * apart >= tile.rows()) announce(tile.counter(0));
#pragma unroll
            for (Strand& strand : strands) strand.suspend(p);
            strands[0].store_bias_gradient(p, true);
          });
    }
  }
};

template <class Pass>
__global__ __launch_bounds__(kThreads, 1) void streamed_recurrence(
    const __grid_constant__ StreamedArguments arguments) {
  typename Pass::Product ring(arguments.plan);
  const int filler = __shfl_sync(ptx::kAllLanes, threadIdx.x / 32, 0) - kTileThreads / 32;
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

}  // namespace

void run_streamed(const Problem& p, const Device& device, cudaStream_t stream) {
  const StreamedArguments arguments{p, StreamedPlan(p, device)};
  const StreamedPlan& plan = arguments.plan;
  if (plan.workspace_bytes > p.workspace_bytes)
    throw std::runtime_error("the workspace is too small: export this program again");
  p.require_aligned_strands(kStrand);
  require_aligned(4 * element_bytes(p.format), {p.weights});
  // The counters and the bias gradient start at zero, and so does the padding of the depth.
  check(cudaMemsetAsync(p.workspace, 0, plan.sums_start, stream), "clearing the workspace");
  const int64_t squares = ceil_div(p.units, 32);
  const Grid grid{std::min<unsigned>(grid_size(plan.tiles), device.multiprocessors), kThreads,
                  plan.shared_bytes, true};
  with_math<false>(p.format, [&]<class Math>(Math) {
    launch(lay_out_weights<Math>, {grid_size(squares * squares * p.gates() * p.layers()), 256},
           stream, arguments);
    with_cell<Math::kExact>(p.cell, [&]<class Cell>(Cell) {
      if (!p.backward)
        return launch(streamed_recurrence<Forward<Math, Cell>>, grid, stream, arguments);
      const int64_t biases = int64_t(p.layers()) * p.rows * Cell::kBiases * p.units;
      check(cudaMemsetAsync(p.bias_gradient, 0, biases * sizeof(float), stream),
            "clearing the bias gradient");
      launch(streamed_recurrence<Backward<Math, Cell>>, grid, stream, arguments);
    });
  });
}

}  // namespace seqops::rnn

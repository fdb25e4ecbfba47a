// The recurrence for weights that fit nowhere on chip. Each step is a matrix product. Forward, a
// tile holds whole units and runs their cells. Backward has too few tiles to fill the card, so its
// depth is cut into slices, and a second kernel adds them up and runs the cells.
#include "common/tile_product.cuh"
#include "rnn/launchers.h"
#include "rnn/strand.cuh"

namespace seqops::rnn {
namespace {

constexpr int kStrand = 4, kCellThreads = 128, kTileColumns = 128;

// The parts of the workspace.
template <class Element>
struct Buffers {
  int depth, extent, slices;
  Element* weights;  // [layer][extent][depth]
  Element* operand;  // [layer][B][depth], and forward a second copy for odd steps
  Element* sums;     // backward: [layer][slice][B][extent]

  __device__ Element* row(const Problem& p, int layer, int row, int step) const {
    const int64_t copy = p.backward ? 0 : step % 2 * p.layers();
    return operand + ((copy + layer) * p.rows + row) * depth;
  }
};

// Forward, the weights are transposed and each unit's gates put together. Both ways they are
// prepared for the tensor cores. A block moves 32 x 32 weights of one gate.
template <class Math>
__global__ void copy_weights(const __grid_constant__ Problem p, typename Math::Element* to) {
  using Element = typename Math::Element;
  __shared__ float tile[32][33];
  Digits digits{blockIdx.x};
  const int unit = 32 * digits.take(ceil_div(p.units, 32)), gate = digits.take(p.gates());
  const int source = 32 * digits.take(ceil_div(p.units, 32)), width = p.gates() * p.units;
  const int64_t layer = int64_t(digits.rest) * p.units * width;
  const int line = threadIdx.x / 8, along = threadIdx.x % 8 * 4;
  const int64_t at = layer + int64_t(source + line) * width + gate * p.units + unit + along;
  float values[4] = {};
  if (source + line < p.units && unit + along < p.units) {
    load_into(values, static_cast<const Element*>(p.weights) + at);
    if (p.backward) as_operand<Math>(values).store(to + at);
  }
  if (p.backward) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) tile[along + i][line] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = tile[line][along + i];
  if (unit + line < p.units && source + along < p.units) {
    as_operand<Math>(values).store(
        to + layer + int64_t((unit + line) * p.gates() + gate) * p.units + source + along);
  }
}

template <class Product>
__device__ const float* multiply(const Problem& p,
                                 const Buffers<typename Product::Element>& buffers, int step,
                                 int layer, int first_row, int first_column, int slice) {
  using Element = typename Product::Element;
  const int stages = ceil_div(ceil_div(buffers.depth, Product::kDepth), buffers.slices);
  // Odd steps go backwards along the depth, and so start with the weights that are still in L2.
  const int depth = (slice * stages + step % 2 * (stages - 1)) * Product::kDepth;
  const int along = step % 2 ? -Product::kDepth : Product::kDepth;
  const Element* weights = buffers.weights + int64_t(layer) * buffers.extent * buffers.depth;
  return Product::run(
      stages,
      MatrixSource<typename Product::A, Element>(buffers.row(p, layer, 0, step), buffers.depth,
                                                 first_row, p.rows, depth, buffers.depth, along),
      MatrixSource<typename Product::B, Element>(weights, buffers.depth, first_column,
                                                 buffers.extent, depth, buffers.depth, along));
}

constexpr int tile_units(int gates) { return kTileColumns / gates / 8 * 8; }

// Calls `use` with an array of `make(0)`, `make(1)` and so on, which need no default constructor.
template <int... kIndices, class Make, class Use>
__device__ void with_array(std::integer_sequence<int, kIndices...>, Make make, Use use) {
  decltype(make(0)) array[] = {make(kIndices)...};
  use(array);
}

// Step -1 only lays out the initial state. A thread's first strands load their inputs before the
// product, which then hides the wait.
template <class Math, class Cell, class Product>
__global__ __launch_bounds__(Product::kThreads,
                             1) void streamed_forward(const __grid_constant__ Problem p,
                                                      const Buffers<typename Math::Element> buffers,
                                                      int step) {
  using Strand = ForwardStrand<Math, Cell, kStrand>;
  constexpr int kUnits = tile_units(Cell::kGates), kStrands = kUnits / kStrand;
  constexpr int kOwn = ceil_div(Product::kM * kStrands, Product::kThreads);
  constexpr int kAtOnce = Math::kExact ? 1 : std::min(kOwn, 4);
  Digits digits{blockIdx.x};
  const int first_row = digits.take(ceil_div(p.rows, Product::kM)) * Product::kM;
  const int first_unit = digits.take(ceil_div(p.units, kUnits)) * kUnits, layer = digits.rest;
  struct Loaded {
    int m, n;
    Strand strand;
    typename Strand::Fetched in;
  };
  const auto load = [&](int own) {
    const int i = own * Product::kThreads + threadIdx.x, m = i / kStrands,
              n = i % kStrands * kStrand;
    Loaded loaded{m, n, Strand(p, layer, first_row + m, first_unit + n, m < Product::kM)};
    step < 0 ? loaded.strand.start(p) : loaded.strand.resume(p);
    loaded.in = loaded.strand.fetch(p, max(step, 0));
    return loaded;
  };
  const auto advance = [&](Loaded& loaded, const float* tile) {
    auto& [m, n, strand, in] = loaded;
    if (!strand.track.real) return;
    if (step >= 0) {
      float product[kStrand * Cell::kGates];
      load_into(product, tile + m * Product::kSumStride + n * Cell::kGates);
      strand.store(p, step, strand.advance(p, step, in, product));
    }
    float h[kStrand];
    strand.read_h(h);
    as_operand<Math>(h).store(buffers.row(p, layer, first_row + m, step + 1) + first_unit + n);
    strand.finish(p);
  };

  ptx::follow_previous_kernel();
  const float* tile = nullptr;
#pragma unroll 1
  for (int first = 0; first < kOwn; first += kAtOnce) {
    with_array(
        std::make_integer_sequence<int, kAtOnce>{}, [&](int i) { return load(first + i); },
        [&](Loaded(&batch)[kAtOnce]) {
          if (first == 0 && step >= 0)
            tile =
                multiply<Product>(p, buffers, step, layer, first_row, first_unit * Cell::kGates, 0);
#pragma unroll
          for (Loaded& loaded : batch) advance(loaded, tile);
        });
  }
}

template <class Product>
__global__
__launch_bounds__(Product::kThreads, Product::kBlocksAtOnce) void streamed_backward_product(
    const __grid_constant__ Problem p, const Buffers<typename Product::Element> buffers, int step) {
  Digits digits{blockIdx.x};
  const int first_row = digits.take(ceil_div(p.rows, Product::kM)) * Product::kM;
  const int first_column = digits.take(ceil_div(p.units, Product::kN)) * Product::kN;
  const int slice = digits.take(buffers.slices), layer = digits.rest;
  ptx::follow_previous_kernel();
  const float* tile = multiply<Product>(p, buffers, step, layer, first_row, first_column, slice);
  auto* sums = buffers.sums + (int64_t(layer) * buffers.slices + slice) * p.rows * p.units;
#pragma unroll 4
  for (int i = 4 * threadIdx.x; i < Product::kM * Product::kN; i += 4 * Product::kThreads) {
    const int m = i / Product::kN, n = i % Product::kN;
    if (first_row + m < p.rows && first_column + n < p.units) {
      float values[4];
      load_into(values, tile + m * Product::kSumStride + n);
      store_as(sums + int64_t(first_row + m) * p.units + first_column + n, values);
    }
  }
}

// Step -1 takes in the last product, and adds up the bias gradient, which would crowd the weights
// out of L2 if every step did.
template <class Math, class Cell>
__global__ __launch_bounds__(kCellThreads) void streamed_backward_cells(
    const __grid_constant__ Problem p, const Buffers<typename Math::Element> buffers, int step) {
  Digits digits{blockIdx.x};
  const int unit =
      (digits.take(ceil_div(p.units, kCellThreads * kStrand)) * kCellThreads + threadIdx.x) *
      kStrand;
  const int row = digits.take(p.rows), layer = digits.rest;
  if (unit >= p.units) return;
  BackwardStrand<Math, Cell, kStrand> strand(p, layer, row, unit);
  const auto ready = strand.prepare(p, strand.fetch(p, max(step, 0)));
  ptx::follow_previous_kernel();
  if (step == p.steps - 1) {
    strand.start(p);
  } else {
    Pack<typename Math::Element, kStrand> parts[kMaxStreamedSlices] = {};
#pragma unroll
    for (int slice = 0; slice < kMaxStreamedSlices; ++slice) {
      const int64_t line = (int64_t(layer) * buffers.slices + slice) * p.rows + row;
      if (slice < buffers.slices)
        parts[slice] = parts[0].load(buffers.sums + line * p.units + unit);
    }
    strand.resume(p);
    float product[kStrand] = {};
#pragma unroll
    for (int i = 0; i < kMaxStreamedSlices * kStrand; ++i)
      product[i % kStrand] += parts[i / kStrand][i % kStrand];
    strand.absorb(product);
  }
  if (step < 0) {
#pragma unroll 4
    for (int earlier = 0; earlier < p.steps; ++earlier) strand.recount(p, earlier);
    return strand.finish(p);
  }
  strand.prefetch(p, max(step - 1, 0));
  const auto out = strand.retreat(step, ready);
#pragma unroll
  for (int g = 0; g < Cell::kGates; ++g) {
    float sides[kStrand];
#pragma unroll
    for (int u = 0; u < kStrand; ++u) sides[u] = out.hidden_side(u, g);
    as_operand<Math>(sides).store(buffers.row(p, layer, row, 0) + g * p.units + unit);
  }
  strand.store(p, step, out);
  strand.suspend(p);
}

template <class Math, int kRows, int kStages>
void run_steps(const Problem& p, const Device& device, cudaStream_t stream) {
  using Element = typename Math::Element;
  using Product =
      TileProduct<Math, kRows, kTileColumns, Along::kDepth, Along::kDepth, true, kStages>;
  const int width = p.gates() * p.units;
  const int64_t lines = int64_t(p.layers()) * p.rows, squares = ceil_div(p.units, 32);
  Buffers<Element> buffers{p.backward ? width : p.units, p.backward ? p.units : width, 1,
                           reinterpret_cast<Element*>(p.workspace)};
  buffers.operand = buffers.weights + int64_t(p.layers()) * p.units * width;
  buffers.sums = buffers.operand + lines * buffers.depth;
  launch(copy_weights<Math>, {grid_size(squares * squares * p.gates() * p.layers()), 256}, stream,
         p, buffers.weights);

  const bool overlaps = device.clusters[2] > 0;
  const int64_t tiles = int64_t(p.layers()) * ceil_div(p.rows, kRows) *
                        ceil_div(p.units, p.backward ? kTileColumns : tile_units(p.gates()));
  if (p.backward) {
    const int most = std::min(kMaxStreamedSlices, ceil_div(width, 4 * Product::kDepth));
    buffers.slices =
        std::clamp<int64_t>(Product::kBlocksAtOnce * device.multiprocessors / tiles, 1, most);
  }
  const Grid product{grid_size(tiles * buffers.slices), Product::kThreads, Product::kSharedBytes,
                     overlaps};
  const Grid cells{grid_size(lines * ceil_div(p.units, kCellThreads * kStrand)), kCellThreads, 0,
                   overlaps};
  with_cell<Math::kExact>(p.cell, [&]<class Cell>(Cell) {
    for (int step = -1; !p.backward && step < p.steps; ++step) {
      launch(streamed_forward<Math, Cell, Product>, product, stream, p, buffers, step);
    }
    for (int step = p.steps - 1; p.backward && step >= -1; --step) {
      launch(streamed_backward_cells<Math, Cell>, cells, stream, p, buffers, step);
      if (step >= 0) launch(streamed_backward_product<Product>, product, stream, p, buffers, step);
    }
  });
}

}  // namespace

void run_streamed(const Problem& problem, const Device& device, cudaStream_t stream) {
  with_math(problem.format, [&]<class Math>(Math) {
    if (device.shared_bytes < 200 * 1024) return run_steps<Math, 64, 3>(problem, device, stream);
    problem.rows > 64 ? run_steps<Math, 128, 6>(problem, device, stream)
                      : run_steps<Math, 64, 8>(problem, device, stream);
  });
}

}  // namespace seqops::rnn

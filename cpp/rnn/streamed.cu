// The recurrence for weights that fit nowhere on chip. Each step is a matrix product, cut along its
// depth until it fills the card, and a pass over the cells that adds up the slices.
//
// The workspace holds the operand [layer][B][depth], then the sums [layer][slice][B][extent].
#include "common/tile_product.cuh"
#include "rnn/launchers.h"
#include "rnn/strand.cuh"

namespace seqops::rnn {
namespace {

constexpr int kStrand = 4, kCellThreads = 128;

struct StepBuffers {
  int depth, extent, slices;
  void* operand;
  float* sums;
};

template <class Math, bool kBackward, int kRows>
using StepProduct = TileProduct<Math, kRows, 128, Along::kDepth,
                                kBackward ? Along::kDepth : Along::kExtent>;

template <class Product>
__global__ __launch_bounds__(Product::kThreads, Product::kBlocksAtOnce) void streamed_product(
    const __grid_constant__ Problem p, const StepBuffers buffers) {
  using Element = typename Product::Element;
  const int row_tiles = ceil_div(p.rows, Product::kM), column_tiles = ceil_div(buffers.extent, Product::kN);
  const int first_row = blockIdx.x % row_tiles * Product::kM;
  const int first_column = blockIdx.x / row_tiles % column_tiles * Product::kN;
  const int64_t layer = blockIdx.x / row_tiles / column_tiles;
  const int stages = ceil_div(ceil_div(buffers.depth, Product::kDepth), buffers.slices);
  const int depth = blockIdx.y * stages * Product::kDepth, width = p.gates() * p.units;

  const MatrixSource<typename Product::A, Element> operand{
      static_cast<const Element*>(buffers.operand) + layer * p.rows * buffers.depth,
      buffers.depth, first_row, p.rows, depth, buffers.depth};
  const MatrixSource<typename Product::B, Element> weights{
      static_cast<const Element*>(p.weights) + layer * p.units * width,
      width, first_column, buffers.extent, depth, buffers.depth};
  const float* tile = Product::run(stages, operand, weights);

  float* sums = buffers.sums + (layer * buffers.slices + blockIdx.y) * p.rows * buffers.extent;
  for (int i = 4 * threadIdx.x; i < Product::kM * Product::kN; i += 4 * Product::kThreads) {
    const int m = i / Product::kN, n = i % Product::kN;
    if (first_row + m < p.rows && first_column + n < buffers.extent) {
      WidePack<float>::load(tile + m * Product::kSumStride + n)
          .store(sums + int64_t(first_row + m) * buffers.extent + first_column + n);
    }
  }
}

// A cell thread's strand, and its part of the buffers.
struct Place {
  int layer, row, unit;

  __device__ explicit Place(const Problem& p) {
    const int64_t strand = int64_t(blockIdx.x) * kCellThreads + threadIdx.x;
    const int per_row = p.units / kStrand;
    unit = strand % per_row * kStrand, row = strand / per_row % p.rows, layer = strand / per_row / p.rows;
  }

  template <class Element>
  __device__ Element* operand(const Problem& p, const StepBuffers& buffers) const {
    return static_cast<Element*>(buffers.operand) + (int64_t(layer) * p.rows + row) * buffers.depth + unit;
  }

  __device__ void add_sums(const Problem& p, const StepBuffers& buffers, int column,
                           float (&total)[kStrand]) const {
    for (int slice = 0; slice < buffers.slices; ++slice) {
      const int64_t line = (int64_t(layer) * buffers.slices + slice) * p.rows + row;
      const auto part = Pack<float, kStrand>::load(buffers.sums + line * buffers.extent + column + unit);
#pragma unroll
      for (int u = 0; u < kStrand; ++u) total[u] += part[u];
    }
  }
};

// Step -1 only lays out the initial state.
template <class Math, class Cell>
__global__ __launch_bounds__(kCellThreads) void streamed_cells_forward(
    const __grid_constant__ Problem p, const StepBuffers buffers, int step) {
  const Place place(p);
  if (place.layer >= p.layers()) return;
  ForwardStrand<Math, Cell, kStrand> strand(p, place.layer, place.row, place.unit);
  if (step < 0) {
    strand.start(p);
  } else {
    strand.resume(p);
    const auto in = strand.fetch(p, step);
    float product[kStrand * Cell::kGates];
#pragma unroll
    for (int g = 0; g < Cell::kGates; ++g) {
      float sums[kStrand] = {};
      place.add_sums(p, buffers, g * p.units, sums);
#pragma unroll
      for (int u = 0; u < kStrand; ++u) product[u * Cell::kGates + g] = sums[u];
    }
    strand.store(p, step, strand.advance(p, step, in, product));
  }
  float h[kStrand];
  strand.read_h(h);
  as_operand<Math>(h).store(place.operand<typename Math::Element>(p, buffers));
  strand.finish(p);
}

// Step -1 only takes in the last product.
template <class Math, class Cell>
__global__ __launch_bounds__(kCellThreads) void streamed_cells_backward(
    const __grid_constant__ Problem p, const StepBuffers buffers, int step) {
  const Place place(p);
  if (place.layer >= p.layers()) return;
  BackwardStrand<Math, Cell, kStrand> strand(p, place.layer, place.row, place.unit);
  const auto in = strand.fetch(p, max(step, 0));
  if (step == p.steps - 1) {
    strand.start(p);
  } else {
    strand.resume(p);
    float product[kStrand] = {};
    place.add_sums(p, buffers, 0, product);
    strand.absorb(product);
  }
  if (step < 0) return strand.finish(p);
  const auto out = strand.retreat(step, strand.prepare(p, in));
#pragma unroll
  for (int g = 0; g < Cell::kGates; ++g) {
    float sides[kStrand];
#pragma unroll
    for (int u = 0; u < kStrand; ++u) sides[u] = out.hidden_side(u, g);
    as_operand<Math>(sides).store(place.operand<typename Math::Element>(p, buffers) + g * p.units);
  }
  strand.store(p, step, out);
  strand.suspend(p);
}

template <class Math, bool kBackward, class Product>
void run_steps(const Problem& p, const Device& device, cudaStream_t stream) {
  const int width = p.gates() * p.units;
  StepBuffers buffers{kBackward ? width : p.units, kBackward ? p.units : width};
  const int64_t tiles = int64_t(p.layers()) * ceil_div(p.rows, Product::kM) * ceil_div(buffers.extent, Product::kN);
  const int most = std::min(kMaxStreamedSlices / (kBackward ? 1 : p.gates()),
                            ceil_div(buffers.depth, 4 * Product::kDepth));
  buffers.slices = std::clamp<int64_t>(2 * device.multiprocessors / tiles, 1, most);
  const int64_t lines = int64_t(p.layers()) * p.rows;
  buffers.operand = p.workspace;
  buffers.sums = reinterpret_cast<float*>(p.workspace + lines * buffers.depth * element_bytes(p.format));

  const Grid product{dim3(grid_size(tiles), buffers.slices), Product::kThreads, Product::kSharedBytes};
  const Grid cells{grid_size(ceil_div(lines * p.units / kStrand, kCellThreads)), kCellThreads};
  with_cell<Math::kExact>(p.cell, [&]<class Cell>(Cell) {
    const auto kernel = kBackward ? streamed_cells_backward<Math, Cell> : streamed_cells_forward<Math, Cell>;
    for (int round = 0; round <= p.steps; ++round) {
      if (round > 0) launch(streamed_product<Product>, product, stream, p, buffers);
      launch(kernel, cells, stream, p, buffers, kBackward ? p.steps - 1 - round : round - 1);
    }
  });
}

template <class Math, bool kBackward>
void run_pass(const Problem& p, const Device& device, cudaStream_t stream) {
  if (p.rows > 64) {
    run_steps<Math, kBackward, StepProduct<Math, kBackward, 128>>(p, device, stream);
  } else {
    run_steps<Math, kBackward, StepProduct<Math, kBackward, 64>>(p, device, stream);
  }
}

}  // namespace

void run_streamed(const Problem& problem, const Device& device, cudaStream_t stream) {
  with_math(problem.format, [&]<class Math>(Math) {
    problem.backward ? run_pass<Math, true>(problem, device, stream)
                     : run_pass<Math, false>(problem, device, stream);
  });
}

}  // namespace seqops::rnn

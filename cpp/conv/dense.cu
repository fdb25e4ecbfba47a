// Dense and grouped convolution as an implicit matrix product. A row of the product is a position
// written, a column is one of its channels, and the depth runs over taps and channels read.
#include <numeric>

#include "common/tile_product.cuh"
#include "conv/epilogue.cuh"

namespace seqops::conv {
namespace {

// Row q of an example writes position q * write_step + write_offset. Its j-th tap is number
// first_tap + j * tap_step, and reads position q * read_step + read_offset + j * read_per_tap.
//
// With a stride, a transposed pass meets different taps at different positions. It runs as `stride`
// phases, each of which meets the same taps everywhere, so that no product is spent on zeros.
struct Walk {
  int taps, first_tap, tap_step, write_step, write_offset, read_step, read_offset, read_per_tap;

  __device__ static Walk forward(const Problem& p) {
    return {p.taps, 0, 1, 1, 0, p.stride, -p.padding, p.dilation};
  }

  __device__ static Walk transposed(const Problem& p, int phase, int common_factor) {
    const int tap_step = p.stride / common_factor, limit = min(tap_step, p.taps);
    int first = 0;
    while (first < limit && (phase + p.padding - first * p.dilation) % p.stride != 0) ++first;
    const int taps = first < limit ? ceil_div(p.taps - first, tap_step) : 0;
    const int offset = (phase + p.padding - first * p.dilation) / p.stride;
    return {taps, first, tap_step, p.stride, phase, 1, offset, -p.dilation / common_factor};
  }
};

// A thread's place along the depth.
struct Cursor {
  int tap, channel, channels, taps_per_stage, channels_per_stage;

  __device__ Cursor(int column, int channels, int stage_depth)
      : tap(column / channels), channel(column % channels), channels(channels),
        taps_per_stage(stage_depth / channels), channels_per_stage(stage_depth % channels) {}

  __device__ void next() {
    tap += taps_per_stage, channel += channels_per_stage;
    if (channel >= channels) channel -= channels, ++tap;
  }
};

struct Tiling {
  int per_example;  // rows of the product
  int row_tiles, column_tiles, phases, common_factor;
};

template <class Stage, class Element, bool kTransposed>
struct WindowSource {
  const Problem& p;
  const Walk& walk;
  Cursor cursor;
  const Element* band;
  // For each of the thread's rows: its example, the first position read, and the valid ones.
  int example[Stage::kCopies], position[Stage::kCopies], begin[Stage::kCopies], end[Stage::kCopies];

  __device__ void locate(int copy, int64_t group_row, int q, bool real) {
    const Side& read = kTransposed ? p.far : p.near;
    example[copy] = group_row;
    position[copy] = q * walk.read_step + walk.read_offset;
    end[copy] = real ? read.length(group_row) : 0;
    if constexpr (kTransposed) {
      begin[copy] = q * walk.write_step + walk.write_offset;  // to compare with each far start
    } else {
      begin[copy] = real && p.starts ? max(p.starts[group_row * p.far.steps + q], 0) : 0;
    }
  }

  __device__ const Element* at(int copy) const {
    const Side& read = kTransposed ? p.far : p.near;
    const int t = position[copy] + cursor.tap * walk.read_per_tap;
    const int64_t step = int64_t(example[copy]) * read.steps + t;
    bool inside = cursor.tap < walk.taps && t >= (kTransposed ? 0 : begin[copy]) && t < end[copy];
    if (kTransposed && p.starts && inside) inside = begin[copy] >= p.starts[step];
    return inside ? band + step * read.channels + cursor.channel : nullptr;
  }
  __device__ void next() { cursor.next(); }
};

// Transposed, the weights are read along their far channels, so they need no rearranging.
template <class Stage, class Element>
struct TransposedWeightSource {
  const Problem& p;
  const Walk& walk;
  Cursor cursor;
  const Element* band;
  int first_column, columns;

  __device__ const Element* at(int copy) const {
    const int column = first_column + Stage::line(copy);
    const int64_t line = int64_t(walk.first_tap + cursor.tap * walk.tap_step) * columns + column;
    return cursor.tap < walk.taps && column < columns ? band + line * p.far.channels + cursor.channel : nullptr;
  }
  __device__ void next() { cursor.next(); }
};

template <class Math, bool kTransposed, int kColumns>
using DenseProduct = TileProduct<Math, 128, kColumns, kColumns == 128 ? 2 : 4, kColumns == 128 ? 4 : 1,
                                 Along::kDepth, kTransposed ? Along::kDepth : Along::kExtent>;

template <class Product, bool kTransposed>
__global__ __launch_bounds__(Product::kThreads, 2) void dense_convolution(
    const __grid_constant__ Problem p, const __grid_constant__ Pass pass, const Tiling tiling) {
  using Element = typename Product::Element;
  extern __shared__ __align__(16) char shared[];
  const Side &read = kTransposed ? p.far : p.near, &write = kTransposed ? p.near : p.far;
  const int depth_channels = read.channels / p.bands, columns = write.channels / p.bands;
  Digits digits{blockIdx.x};
  const int first_column = digits.take(tiling.column_tiles) * Product::kN, phase = digits.take(tiling.phases);
  const int64_t first_row = int64_t(digits.take(tiling.row_tiles)) * Product::kM;
  const int band = digits.take(p.bands), group = digits.rest;
  const Walk walk = kTransposed ? Walk::transposed(p, phase, tiling.common_factor) : Walk::forward(p);
  const int first_example = first_row / tiling.per_example, first_q = first_row % tiling.per_example;
  const auto place = [&](int m) {
    const uint32_t q = first_q + m;
    return int2{first_example + int(q / tiling.per_example), int(q % tiling.per_example)};
  };

  const Cursor cursor(Product::A::column(), depth_channels, Product::kDepth);
  WindowSource<typename Product::A, Element, kTransposed> windows{
      p, walk, cursor, static_cast<const Element*>(read.data) + band * depth_channels};
#pragma unroll
  for (int copy = 0; copy < Product::A::kCopies; ++copy) {
    const auto [example, q] = place(Product::A::line(copy));
    windows.locate(copy, int64_t(group) * p.rows + example, q, example < p.rows);
  }
  const int depth = walk.taps * depth_channels, stages = ceil_div(depth, Product::kDepth);
  const Element* weights = static_cast<const Element*>(pass.weights) +
                           int64_t(group) * p.taps * (p.near.channels / p.bands) * p.far.channels +
                           band * (p.far.channels / p.bands);
  const float* tile;
  if constexpr (kTransposed) {
    const TransposedWeightSource<typename Product::B, Element> source{p, walk, cursor, weights, first_column, columns};
    tile = Product::run(shared, stages, windows, source, weights);
  } else {
    const MatrixSource<typename Product::B, Element> source{weights, p.far.channels, first_column, columns, 0, depth};
    tile = Product::run(shared, stages, windows, source, weights);
  }

  constexpr int kWidth = kWide<Element>, kPerRow = Product::kN / kWidth;
  const int n = threadIdx.x % kPerRow * kWidth, channel = band * columns + first_column + n;
  if (first_column + n >= columns) return;
  float bias[kWidth] = {};
  if (pass.bias) load_into(bias, pass.bias + int64_t(group) * write.channels + channel);
#pragma unroll 1
  for (int m = threadIdx.x / kPerRow; m < Product::kM; m += Product::kThreads / kPerRow) {
    const auto [example, q] = place(m);
    const int t = q * walk.write_step + walk.write_offset;
    if (example >= p.rows || t >= write.steps) continue;
    float sums[kWidth];
    load_into(sums, tile + m * Product::kSumStride + n);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += bias[i];
    const int64_t row = int64_t(group) * p.rows + example;
    finish<Element>(pass, write.data, (row * write.steps + t) * write.channels + channel, t < write.length(row), sums);
  }
}

template <class Product, bool kTransposed>
void launch_dense(const Problem& p, const Pass& pass, cudaStream_t stream) {
  const Side& write = kTransposed ? p.near : p.far;
  Tiling tiling{};
  tiling.phases = kTransposed ? std::min(p.stride, write.steps) : 1;
  tiling.common_factor = std::gcd(p.stride, p.dilation);
  tiling.per_example = ceil_div(write.steps, kTransposed ? p.stride : 1);
  tiling.row_tiles = grid_size(ceil_div(int64_t(p.rows) * tiling.per_example, Product::kM));
  tiling.column_tiles = ceil_div(write.channels / p.bands, Product::kN);
  const int64_t blocks = int64_t(p.groups) * p.bands * tiling.row_tiles * tiling.phases * tiling.column_tiles;
  launch(dense_convolution<Product, kTransposed>, {grid_size(blocks), Product::kThreads, Product::kSharedBytes},
         stream, p, pass, tiling);
}

template <class Math, bool kTransposed>
void choose_tile(const Problem& p, const Pass& pass, cudaStream_t stream) {
  if ((kTransposed ? p.near : p.far).channels / p.bands > 64) {
    launch_dense<DenseProduct<Math, kTransposed, 128>, kTransposed>(p, pass, stream);
  } else {
    launch_dense<DenseProduct<Math, kTransposed, 64>, kTransposed>(p, pass, stream);
  }
}

}  // namespace

void run_dense(const Problem& problem, const Pass& pass, cudaStream_t stream) {
  with_math(problem.format, [&]<class Math>(Math) {
    pass.transposed ? choose_tile<Math, true>(problem, pass, stream) : choose_tile<Math, false>(problem, pass, stream);
  });
}

}  // namespace seqops::conv

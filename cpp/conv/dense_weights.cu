// The weight gradient of a dense or grouped convolution, as an implicit matrix product. A row is a
// tap and a near channel, a column is a far channel, and the depth runs over examples and far
// positions. One more row reads ones, and so becomes the bias gradient.
#include "common/tile_product.cuh"
#include "conv/problem.h"

namespace seqops::conv {
namespace {

template <class Element>
constexpr uint32_t kOnes = sizeof(Element) == 4              ? 0x3f800000
                           : std::is_same_v<Element, __half> ? 0x3c003c00
                                                             : 0x3f803f80;

// One side's elements for the far positions of a stage. No stage spans two examples.
template <class Stage, class Element, bool kNear, bool kStarts>
struct PositionSource {
  const Problem& p;
  const Element* channel;  // null for a row or column outside the product
  uint32_t constant;
  int offset;  // of the thread's tap
  int64_t row, last_row;
  int first;
  // Of the example: what far position 0 reads, the step from there, and the far positions that
  // read.
  const Element* origin;
  int64_t step;
  int begin;
  uint32_t count;

  __device__ void enter() {
    const Side& side = kNear ? p.near : p.far;
    int end = channel && row <= last_row ? p.far.length(row) : 0;
    begin = 0;
    if (kNear && !constant && end > 0) {
      begin = ceil_div(max(-offset, 0), p.stride);
      end = min(end, ceil_div(max(p.near.length(row) - offset, 0), p.stride));
    }
    count = max(end - begin, 0);
    origin = channel + (row * side.steps + offset) * side.channels;
    step = int64_t(kNear ? p.stride : 1) * side.channels;
  }

  __device__ Copy at(int copy) const {
    const int t = first + Stage::line(0), further = copy * Stage::kLinesPerPass;
    bool inside = uint32_t(t + further - begin) < count;
    if constexpr (kStarts)
      inside =
          inside && (constant || t + further + offset >= p.starts[row * p.far.steps + t + further]);
    return {origin + t * step + further * step, inside};
  }

  __device__ void next() {
    first += Stage::kLines;
    if (first >= p.far.steps) first = 0, ++row, enter();
  }
};

template <class Math, int kColumns>
using WeightProduct = TileProduct<Math, kColumns, Along::kExtent, Along::kExtent>;

template <class Product, bool kStarts>
__global__ __launch_bounds__(Product::kThreads, Product::kBlocksAtOnce) void dense_weight_gradient(
    const __grid_constant__ Problem p, const WeightSums sums) {
  using Element = typename Product::Element;
  const int near_channels = p.near.channels / p.bands, columns = p.far.channels / p.bands;
  const int weight_rows = p.taps * near_channels;
  Digits digits{blockIdx.x};
  const int first_column = digits.take(ceil_div(columns, Product::kN)) * Product::kN;
  const int first_row = digits.take(weight_rows / Product::kM + 1) * Product::kM;
  const int band = digits.take(p.bands), slice = digits.take(sums.slices), group = digits.rest;

  const int per_example = ceil_div(p.far.steps, Product::kDepth);
  const int64_t all_stages = int64_t(p.rows) * per_example;
  const int64_t first_stage = all_stages * slice / sums.slices;
  const int stages = all_stages * (slice + 1) / sums.slices - first_stage;
  const int64_t row = int64_t(group) * p.rows + first_stage / per_example;
  const int64_t last_row = int64_t(group + 1) * p.rows - 1;
  const int first = first_stage % per_example * Product::kDepth;

  const int m = first_row + Product::A::column(), n = first_column + Product::B::column();
  const Element* near =
      static_cast<const Element*>(p.near.data) + band * near_channels + m % near_channels;
  const Element* far = static_cast<const Element*>(p.far.data) + band * columns + n;
  PositionSource<typename Product::A, Element, true, kStarts> a{
      p,
      m <= weight_rows ? near : nullptr,
      m == weight_rows ? kOnes<Element> : 0,
      m / near_channels * p.dilation - p.padding,
      row,
      last_row,
      first};
  PositionSource<typename Product::B, Element, false, false> b{
      p, n < columns ? far : nullptr, 0, 0, row, last_row, first};
  a.enter(), b.enter();
  const float* tile = Product::run(stages, a, b);

  const int64_t part = int64_t(group) * sums.slices + slice;
  for (int i = 4 * threadIdx.x; i < Product::kM * Product::kN; i += 4 * Product::kThreads) {
    const int line = first_row + i / Product::kN, column = first_column + i % Product::kN;
    if (line > weight_rows || column >= columns) continue;
    float* to = sums.data + (part * (weight_rows + 1) + line) * p.far.channels;
    WidePack<float>::load(tile + i / Product::kN * Product::kSumStride + i % Product::kN)
        .store(to + band * columns + column);
  }
}

template <class Product, bool kStarts = false>
void launch_weights(const Problem& p, const WeightSums& sums, cudaStream_t stream) {
  const int64_t tiles = int64_t(p.taps * (p.near.channels / p.bands) / Product::kM + 1) *
                        ceil_div(p.far.channels / p.bands, Product::kN);
  const unsigned blocks = grid_size(tiles * p.bands * sums.slices * p.groups);
  launch(dense_weight_gradient<Product, kStarts>,
         {blocks, Product::kThreads, Product::shared_bytes()}, stream, p, sums);
}

}  // namespace

void dense_weight_sums(const Problem& problem, const WeightSums& sums, cudaStream_t stream) {
  require_aligned(16, {problem.near.data, problem.far.data, sums.data});
  with_math(problem.format, [&]<class Math>(Math) {
    if (problem.starts) {
      launch_weights<WeightProduct<Math, 64>, true>(problem, sums, stream);
    } else if (problem.far.channels / problem.bands > 64) {
      launch_weights<WeightProduct<Math, 128>>(problem, sums, stream);
    } else {
      launch_weights<WeightProduct<Math, 64>>(problem, sums, stream);
    }
  });
}

}  // namespace seqops::conv

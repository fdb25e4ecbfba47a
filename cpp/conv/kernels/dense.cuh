// Dense and grouped convolution as an implicit GEMM. A row of the GEMM is a position
// written, a column is one of its channels, and K runs over taps and channels read.
#pragma once

#include "conv/kernels/epilogue.cuh"
#include "device/tile_gemm.cuh"

namespace seqops::conv {

// Row q of an example writes position q * write_step + write_offset. Its j-th tap is number
// first_tap + j * tap_step, and reads position q * read_step + read_offset + j * read_per_tap.
//
// With a stride, a transposed pass meets different taps at different positions. It runs as `stride`
// phases, each of which meets the same taps everywhere, so that no MMA is spent on zeros.
struct Walk {
  int taps, first_tap, tap_step, write_step, write_offset, read_step, read_offset, read_per_tap;

  __device__ static Walk forward(const Problem& p) {
    return {p.taps, 0, 1, 1, 0, p.stride, -p.padding, p.dilation};
  }

  __device__ static Walk transposed(const Problem& p, int phase, int common_factor) {
    if (p.stride == 1) return {p.taps, 0, 1, 1, 0, 1, p.padding, -p.dilation};
    const int tap_step = p.stride / common_factor, limit = min(tap_step, p.taps);
    int first = 0;
    while (first < limit && (phase + p.padding - first * p.dilation) % p.stride != 0) ++first;
    const int taps = first < limit ? ceil_div(p.taps - first, tap_step) : 0;
    const int offset = (phase + p.padding - first * p.dilation) / p.stride;
    return {taps, first, tap_step, p.stride, phase, 1, offset, -p.dilation / common_factor};
  }

  // The first phase of those that share their windows. Each later one has the next taps.
  __device__ static Walk first_phase(const Problem& p) {
    return {p.taps / p.stride,    0, p.stride, p.stride, -(p.padding % p.stride), 1,
            p.padding / p.stride, -1};
  }
};

// A thread's place along K.
struct Cursor {
  int tap, channel, channels, taps_per_stage, channels_per_stage;

  __device__ Cursor(int column, int channels, int stage_depth)
      : tap(column / channels),
        channel(column % channels),
        channels(channels),
        taps_per_stage(stage_depth / channels),
        channels_per_stage(stage_depth % channels) {}

  __device__ void next() {
    tap += taps_per_stage, channel += channels_per_stage;
    if (channel >= channels) channel -= channels, ++tap;
  }
};

// kStarts is for a transposed pass with starts, whose bounds differ from tap to tap.
template <class Stage, class Element, bool kTransposed, bool kStarts>
struct WindowSource {
  const Problem& p;
  const Walk& walk;
  Cursor cursor;
  // For each of the thread's rows: where its first tap reads, how far that lies past the first
  // valid position, and how many positions are valid.
  const Element* origin[Stage::kCopies];
  int position[Stage::kCopies];
  uint32_t valid[Stage::kCopies];
  const int32_t* starts[kStarts ? Stage::kCopies : 1];
  int written[kStarts ? Stage::kCopies : 1];

  __device__ void locate(int copy, const Element* group, int64_t batch_row, int q, bool real) {
    const Side& read = kTransposed ? p.output : p.input;
    const int first = q * walk.read_step + walk.read_offset;
    const int begin =
        !kTransposed && real && p.starts ? max(p.starts[batch_row * p.output.steps + q], 0) : 0;
    origin[copy] = group + (batch_row * read.steps + first) * read.channels;
    position[copy] = first - begin;
    valid[copy] = real ? max(read.length(batch_row) - begin, 0) : 0;
    if constexpr (kStarts) {
      starts[copy] = p.starts + batch_row * read.steps + first;
      written[copy] = q * walk.write_step + walk.write_offset;
    }
  }

  __device__ Copy at(int copy) const {
    const int shift = cursor.tap * walk.read_per_tap;
    bool inside = cursor.tap < walk.taps && uint32_t(position[copy] + shift) < valid[copy];
    if constexpr (kStarts) inside = inside && written[copy] >= starts[copy][shift];
    return {origin[copy] +
                (int64_t(shift) * (kTransposed ? p.output : p.input).channels + cursor.channel),
            inside};
  }
  __device__ void next() { cursor.next(); }
};

// With a stride of 1 and narrow groups, a tile's windows overlap so much that it copies the
// positions under them just once, one to a line. Each tap then reads those lines with its own
// shift.
template <class Stage, class Element>
struct SpanSource {
  const Element* first;  // position `position`, which is line 0
  int position, length, stride, lines, steps_per_tap;
  int shift_per_tap, taps_left;
  Place next;

  __device__ void stay(uint32_t stage) {
    next.stage = stage;
    const int chunk = threadIdx.x % 8;
    const bool real = chunk < 2 * steps_per_tap, read = real || taps_left * steps_per_tap % 4;
    for (int line = threadIdx.x / 8; line < lines && read; line += kTileThreads / 8) {
      ptx::cp_async(stage + Stage::offset(line, chunk),
                    first + int64_t(line) * stride + Stage::column(),
                    real && uint32_t(position + line) < length);
    }
  }

  // Steps can be left over after the last tap only if a tap takes fewer than a line's four. They go
  // on into the zeros at the lines' ends: their zero weights would turn an infinity into NaN.
  __device__ Place operator()(int) {
    const Place place{next.stage, min(next.step, 3), next.shift};
    if (++next.step == steps_per_tap && --taps_left > 0) next.step = 0, next.shift += shift_per_tap;
    return place;
  }
};

// Forward, the weights are a row-major matrix of K by columns.
template <class Stage, class Element>
struct WeightSource {
  const Element* from;  // the thread's first copy of the stage
  int stride, lines_left;

  __device__ Copy at(int copy) const {
    const int line = copy * Stage::kLinesPerPass;
    return {from + int64_t(line) * stride, line < lines_left};
  }
  __device__ void next() { from += int64_t(Stage::kLines) * stride, lines_left -= Stage::kLines; }
};

// Transposed, the weights are read along their output channels, so they need no rearranging.
template <class Stage, class Element>
struct TransposedWeightSource {
  const Problem& p;
  const Walk& walk;
  Cursor cursor;
  const Element* group;
  int first_column, channels, columns;

  __device__ Copy at(int copy) const {
    const int column = first_column + Stage::line(copy);
    const int line = (walk.first_tap + cursor.tap * walk.tap_step) * channels + column;
    return {group + int64_t(line) * p.output.channels + cursor.channel,
            cursor.tap < walk.taps && column < columns};
  }
  __device__ void next() { cursor.next(); }
};

template <class Math, bool kTransposed, int kColumns>
using DenseGemm = TileGemm<Math, kColumns, Major::kK, kTransposed ? Major::kK : Major::kMN>;

template <class Math, bool kTransposed, int kColumns, Reading kReading, Activation kActivation>
__global__ __launch_bounds__(
    kTileThreads,
    DenseGemm<Math, kTransposed, kColumns>::
        kBlocksAtOnce) void dense_convolution(const __grid_constant__ DenseArguments arguments) {
  using Gemm = DenseGemm<Math, kTransposed, kColumns>;
  const Problem& p = arguments.problem;
  const Pass pass = specialised<kActivation>(arguments.pass);
  const Tiling& tiling = arguments.tiling;
  using Element = typename Gemm::Element;
  const Side &read = kTransposed ? p.output : p.input, &write = kTransposed ? p.input : p.output;
  constexpr bool kShares = kReading == Reading::kSharedWindows;
  const int depth_channels = read.channels / p.groups, channels = write.channels / p.groups;
  const int columns = kShares ? p.stride * channels : channels;
  Digits digits{blockIdx.x};
  const int first_column = digits.take(tiling.column_tiles) * Gemm::kN,
            phase = digits.take(tiling.phases);
  const int64_t first_row = int64_t(digits.take(tiling.row_tiles)) * Gemm::kM;
  const int group = digits.take(p.groups), instance = digits.rest;
  const Walk walk = kShares       ? Walk::first_phase(p)
                    : kTransposed ? Walk::transposed(p, phase, tiling.common_factor)
                                  : Walk::forward(p);
  const int first_example =
      first_row >> 32 ? first_row / tiling.per_example : uint32_t(first_row) / tiling.per_example;
  const int first_q = first_row - int64_t(first_example) * tiling.per_example;
  const auto place = [&](int m) {
    const uint32_t q = first_q + m;
    if (q < tiling.per_example) return int2{first_example, int(q)};
    return int2{first_example + int(q / tiling.per_example), int(q % tiling.per_example)};
  };

  const Cursor cursor(Gemm::A::column(), depth_channels, Gemm::kK);
  const int depth = walk.taps * depth_channels, stages = ceil_div(depth, Gemm::kK);
  const Element* weights =
      static_cast<const Element*>(pass.weights) +
      int64_t(instance) * p.taps * (p.input.channels / p.groups) * p.output.channels +
      group * (p.output.channels / p.groups);
  using A = typename Gemm::A;
  using B = typename Gemm::B;
  const auto multiply = [&](auto source) {
    if constexpr (kTransposed) {
      return Gemm::run(stages, source,
                       TransposedWeightSource<B, Element>{p, walk, cursor, weights, first_column,
                                                          channels, columns});
    } else {
      const int column = first_column + B::column();
      return Gemm::run(
          stages, source,
          WeightSource<B, Element>{weights + int64_t(B::line(0)) * p.output.channels + column,
                                   p.output.channels, column < columns ? depth - B::line(0) : 0});
    }
  };

  const Element* inputs = static_cast<const Element*>(read.data) + group * depth_channels;
  const float* tile;
  if constexpr (kReading == Reading::kSpan) {
    const int64_t row = int64_t(instance) * p.rows + first_example;
    const int reach = (p.taps - 1) * p.dilation, shift = kTransposed ? reach : 0;
    const int position = first_q + walk.read_offset - shift;
    tile = multiply(SpanSource<A, Element>{inputs + (row * read.steps + position) * read.channels,
                                           position,
                                           read.length(row),
                                           read.channels,
                                           Gemm::kM + reach,
                                           depth_channels / (2 * kWide<Element>),
                                           walk.read_per_tap,
                                           p.taps,
                                           {.shift = shift}});
  } else {
    WindowSource<A, Element, kTransposed, kReading == Reading::kWindowsWithStarts> windows{p, walk,
                                                                                           cursor};
#pragma unroll
    for (int copy = 0; copy < A::kCopies; ++copy) {
      const auto [example, q] = place(A::line(copy));
      windows.locate(copy, inputs, int64_t(instance) * p.rows + example, q, example < p.rows);
    }
    tile = multiply(windows);
  }

  constexpr int kWidth = kWide<Element>, kPerRow = Gemm::kN / kWidth;
  const int n = threadIdx.x % kPerRow * kWidth, column = first_column + n;
  if (column >= columns) return;
  const int own_phase = kShares ? column / channels : 0;
  const int channel = (group - own_phase) * channels + column;
  float bias[kWidth] = {};
  if (pass.bias) load_into(bias, pass.bias + int64_t(instance) * write.channels + channel);
  constexpr int kRowsAtOnce = Gemm::kThreads / kPerRow;
  auto [example, q] = place(threadIdx.x / kPerRow);
#pragma unroll 1
  for (int m = threadIdx.x / kPerRow; m < Gemm::kM && example < p.rows;) {
    const int64_t row = int64_t(instance) * p.rows + example;
    const int length = write.length(row);
    const int64_t origin = row * write.steps * write.channels + channel;
#pragma unroll 2
    for (; m < Gemm::kM && q < tiling.per_example; m += kRowsAtOnce, q += kRowsAtOnce) {
      const int t = q * walk.write_step + walk.write_offset + own_phase;
      if (uint32_t(t) >= write.steps) continue;
      float sums[kWidth];
      load_into(sums, tile + m * Gemm::kSumStride + n);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] += bias[i];
      finish<Element>(pass, write.data, origin + int64_t(t) * write.channels, t < length, sums);
    }
    while (q >= tiling.per_example) q -= tiling.per_example, ++example;
  }
}

}  // namespace seqops::conv

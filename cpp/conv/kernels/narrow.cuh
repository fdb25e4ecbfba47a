// A pass of a narrow layer, forward or transposed: narrow_plan.h has its terms.
#pragma once

#include "conv/kernels/epilogue.cuh"
#include "conv/kernels/transposing_span.cuh"

namespace seqops::conv {

// A lane's sums for a row are runs of kRun channels, which it stores as vectors. To write channels
// first, its two rows of an MMA are neighbouring positions, and it stores those as a pair.
template <class Config, bool kTransposed, int kRun, bool kWritesChannelsFirst>
class NarrowBlock {
  using Math = typename Config::Math;
  using Element = typename Math::Element;
  static constexpr int kFragmentBytes = NarrowPlan::kFragmentBytes;
  static constexpr int kRowTiles = Config::kPlan.row_tiles,
                       kColumnTiles = Config::kPlan.column_tiles;
  static constexpr bool kInterleaved = Config::kPlan.is_interleaved;
  // Unrolled steps have constant offsets, but many would take long to compile.
  static constexpr int kUnrolledSteps = std::min(256 / (kRowTiles * kColumnTiles), 64);

 public:
  using Accumulators = float[kRowTiles][kColumnTiles][4];

  __device__ NarrowBlock(const Problem& p, const Pass& pass, const NarrowPlan& plan, int instance,
                         int first_group)
      : p_(p),
        pass_(pass),
        plan_(plan),
        write_(kTransposed ? p.input : p.output),
        width_(write_.channels / p.groups),
        instance_(instance),
        first_group_(first_group),
        group_(threadIdx.x / 32 / plan.slabs),
        first_row_(threadIdx.x / 32 % plan.slabs * 16 * kRowTiles),
        shared_(ptx::shared_address(narrow_shared)) {}

  // The whole block calls this. All that pads the GEMM is zero.
  __device__ void lay_out_weights() const {
    const Span& span = plan_.span;
    for (int i = threadIdx.x; i < span.groups * plan_.columns(); i += kNarrowThreads) {
      const int channel =
          (first_group_ + i / plan_.columns()) * width_ + i % plan_.columns() % width_;
      ptx::store_shared(
          shared_ + plan_.bias_start() + 4 * i,
          pass_.bias ? pass_.bias[int64_t(instance_) * write_.channels + channel] : 0.f);
    }
    const int inputs = p_.input.channels / p_.groups, outputs = p_.output.channels / p_.groups;
    const Element* weights = static_cast<const Element*>(pass_.weights) +
                             int64_t(instance_) * p_.taps * inputs * p_.output.channels;
    const int lane = threadIdx.x % 32;
#pragma unroll std::max(8 / kColumnTiles, 2)
    for (int index = threadIdx.x / 32; index < plan_.fragments() / kColumnTiles;
         index += kNarrowWarps) {
      Digits digits{uint32_t(index)};
      const int step = digits.take(plan_.steps()), column_chunk = digits.take(plan_.column_chunks);
      const int channel_chunk = digits.take(plan_.channel_chunks),
                group = first_group_ + digits.rest;
      Element fragments[kColumnTiles][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int granule = granule_at(2 * step + half), tap = granule / span.granules();
        const int channel = granule % span.granules() * kGranule + lane % 4 * 2;
        const int read = channel_chunk * span.channels + channel;
#pragma unroll
        for (int tile = 0; tile < kColumnTiles; ++tile) {
          const auto [phase, written] = place_of(column(column_chunk, tile, lane / 4));
          const int k = kTransposed ? phase + (plan_.taps - 1 - tap) * plan_.phases : tap;
          const bool real =
              granule >= 0 && channel < span.channels && phase < plan_.phases && k < p_.taps;
          const int at = (k * inputs + (kTransposed ? written : read)) * p_.output.channels +
                         group * outputs + (kTransposed ? read : written);
          fragments[tile][2 * half] = real ? weights[at] : Element{};
          fragments[tile][2 * half + 1] =
              real ? weights[at + (kTransposed ? 1 : p_.output.channels)] : Element{};
        }
      }
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        uint2 words;
        memcpy(&words, fragments[tile], sizeof words);
        ptx::store_shared(weights_of(index) + tile * kFragmentBytes, words);
      }
    }
  }

  // Whether the warp has any of a tile's first `rows` rows.
  __device__ bool has_work(int rows) const {
    return group_ < plan_.span.groups && first_row_ < rows;
  }

  // A phase that lacks the head's tap has zeros for its weights. Its sums start again after the
  // head, as those zeros would let an infinity or a NaN through.
  __device__ __forceinline__ void multiply(Accumulators& acc, uint32_t span, int channel_chunk,
                                           int column_chunk) const {
    const int line = first_row_ / (kInterleaved ? kRowTiles : 1) + row_of(threadIdx.x % 16);
    const uint32_t a = span + group_ * plan_.span.group_bytes() + line * plan_.span.pitch();
    const int chunk = (group_ * plan_.channel_chunks + channel_chunk) * plan_.column_chunks;
    const uint32_t b = weights_of((chunk + column_chunk) * plan_.steps());
    if constexpr (kInterleaved) return add_taps(acc, a, b);
    if (kTransposed && plan_.head_granules()) {
      add_steps(acc, a, b, 0, plan_.head_granules());
#pragma unroll
      for (int i = 0; i < kRowTiles * kColumnTiles * 4; ++i) {
        const int tile = i / 4 % kColumnTiles;
        if (column(column_chunk, tile, threadIdx.x % 4 * 2) >= plan_.head_phases * width_)
          acc[i / 4 / kColumnTiles][tile][i % 4] = 0.f;
      }
    }
    add_steps(acc, a, b, plan_.head_steps(), plan_.tail_granules());
  }

  // The tile's first row writes from position `first` on.
  __device__ __forceinline__ void store(const Accumulators& acc, int64_t row, int first,
                                        int column_chunk) const {
    const int length = write_.length(row);
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; tile += kRun / 2) {
      const int first_column = column(column_chunk, tile, threadIdx.x % 4 * 2);
      const auto [phase, own] = place_of(first_column);
      if (phase >= plan_.phases) continue;
      const int channel = (first_group_ + group_) * width_ + own;
      const auto bias = ptx::load_shared<Pack<float, kRun>>(
          shared_ + plan_.bias_start() + 4 * (group_ * plan_.columns() + first_column));
      if constexpr (kWritesChannelsFirst) {
        store_pairs(acc, tile, bias, (row * write_.channels + channel) * write_.steps,
                    first + first_row_, length);
        continue;
      }
      const int phases = kTransposed ? plan_.phases : 1;
      const int first_t =
          first + (first_row_ + row_in_slab(0, threadIdx.x % 32 / 4)) * phases + phase;
      const int64_t origin = (row * write_.steps + first_t) * write_.channels + channel;
#pragma unroll
      for (int line = 0; line < 2 * kRowTiles; ++line) {
        const int further = row_in_slab(line / 2, line % 2 * 8) * phases, t = first_t + further;
        float sums[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums[i] = t < length ? acc[line / 2][tile + i / 2][line % 2 * 2 + i % 2] + bias[i] : 0.f;
        // The compiler would split a plain store here into words.
        activate_and_store<Element>(pass_, write_.data, sums, [&](Element* array) {
          ptx::store_global_if(uint32_t(t) < write_.steps,
                               array + origin + int64_t(further) * write_.channels,
                               Pack<Element, kRun>::of(sums));
        });
      }
    }
  }

 private:
  __device__ static int row_in_slab(int row_tile, int m) {
    return kInterleaved ? m * kRowTiles + row_tile : row_tile * 16 + m;
  }

  // The row of the GEMM that an MMA has in its row `m`. Rows m and m + 8 make a pair. The later
  // four pairs are in reverse order, so that the eight rows of one load lie in different banks.
  __device__ static int row_of(int m) {
    return kWritesChannelsFirst ? m % 8 * 2 + (m / 8 ^ m / 4 % 2) : m;
  }

  // A lane's two channels of one column tile, whose sequences start at `origin`. The warp's first
  // position is `first`.
  __device__ __forceinline__ void store_pairs(const Accumulators& acc, int tile,
                                              Pack<float, kRun> bias, int64_t origin, int first,
                                              int length) const {
    const bool reversed = threadIdx.x % 32 >= 16;
    const int own = first + threadIdx.x % 32 / 4 * 2;
    // With an odd number of steps, every other sequence starts within a word.
    const bool is_whole = write_.steps % 2 == 0 && first + 16 * kRowTiles <= length;
    const auto position = [&](int i) { return own + i / 4 * 16 + i % 2; };
    float sums[4 * kRowTiles];  // [row tile][channel][position]
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      const int c = i / 2 % 2;
      sums[i] = (reversed == i % 2 ? acc[i / 4][tile][c] : acc[i / 4][tile][2 + c]) + bias[c];
    }
    activate_and_store<Element>(pass_, write_.data, sums, [&](Element* array) {
      Element* to[] = {array + origin + own, array + origin + own + write_.steps};
      if (is_whole) {
#pragma unroll
        for (int i = 0; i < 4 * kRowTiles; i += 2)
          Pack<Element, 2>::of(sums + i).store(to[i / 2 % 2] + i / 4 * 16);
        return;
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        ptx::store_global_if(position(i) < write_.steps, to[i / 2 % 2] + (position(i) - own),
                             Element(position(i) < length ? sums[i] : 0.f));
      }
    });
  }

  // The window's granule at a place along K, or -1 where the head or the rest ends in padding.
  __device__ int granule_at(int place) const {
    const int in_tail = place - 2 * plan_.head_steps();
    if (in_tail < 0) return place < plan_.head_granules() ? place : -1;
    return in_tail < plan_.tail_granules() ? plan_.head_granules() + in_tail : -1;
  }

  // The column of the result that column `n` of an MMA holds.
  __device__ static int column(int chunk, int tile, int n) {
    const int own = 2 * tile + n % 2;
    return chunk * 8 * kColumnTiles + (own / kRun * 4 + n / 2) * kRun + own % kRun;
  }

  // A column's phase and channel.
  __device__ int2 place_of(int column) const {
    if (kTransposed && plan_.phases > 1) return {column / width_, column % width_};
    return {column >= width_, column};
  }

  __device__ uint32_t weights_of(int step) const {
    return shared_ + plan_.weights_start() + step * kColumnTiles * kFragmentBytes +
           threadIdx.x % 32 * 8;
  }

  __device__ __forceinline__ static void add_windows(Accumulators& acc, const uint4* windows,
                                                     uint32_t b, int step) {
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const uint2 w = ptx::load_shared<uint2>(b + (step * kColumnTiles + tile) * kFragmentBytes);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) Math::mma(acc[m][tile], windows[m], w.x, w.y);
    }
  }

  // All steps of interleaved tiles, which take each pair of granules through all taps.
  __device__ __forceinline__ void add_taps(Accumulators& acc, uint32_t a, uint32_t b) const {
    constexpr int kTaps = Config::kPlan.taps, kPairs = Config::kPlan.span.granules() / 2;
#pragma unroll std::max(kUnrolledSteps / kTaps, 1)
    for (int pair = 0; pair < kPairs; ++pair) {
      const uint32_t own = a + (2 * pair + threadIdx.x % 32 / 16) * kVectorBytes;
      uint4 windows[kRowTiles - 1 + kTaps];
#pragma unroll
      for (int line = 0; line < kRowTiles - 1 + kTaps; ++line) {
        windows[line] = ptx::ldmatrix(own + plan_.span.offset(line));
        const int tap = line - (kRowTiles - 1);
        if (tap >= 0) add_windows(acc, windows + tap, b, tap * kPairs + pair);
      }
    }
  }

  __device__ __forceinline__ void add_steps(Accumulators& acc, uint32_t a, uint32_t b, int first,
                                            int granules) const {
    const int tile_bytes = 16 * plan_.span.pitch();
    const auto offset_of = [&](int place) {
      return plan_.span.window_offset(max(granule_at(place), 0), p_.dilation);
    };
    const auto add_step = [&](int step, bool is_whole) {
      // The upper lanes address the step's second granule.
      const int lower = offset_of(2 * step);
      const int offset = lower + threadIdx.x % 32 / 16 * (offset_of(2 * step + 1) - lower);
      uint4 windows[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        windows[m] = ptx::ldmatrix(a + offset + m * tile_bytes);
        if (!is_whole) windows[m].z = windows[m].w = 0;
      }
      add_windows(acc, windows, b, step);
    };
#pragma unroll kUnrolledSteps
    for (int step = first; step < first + granules / 2; ++step) add_step(step, true);
    if (granules % 2) add_step(first + granules / 2, false);
  }

  const Problem& p_;
  const Pass& pass_;
  const NarrowPlan& plan_;
  const Side& write_;
  const int width_, instance_, first_group_, group_, first_row_;
  const uint32_t shared_;
};

template <class Config, bool kTransposed, class Copier, int kRun, bool kWritesChannelsFirst,
          Activation kActivation>
__global__ __launch_bounds__(kNarrowThreads, 2) void narrow_convolution(
    const __grid_constant__ NarrowArguments arguments) {
  using Block = NarrowBlock<Config, kTransposed, kRun, kWritesChannelsFirst>;
  const Problem p = specialised(arguments.problem, Config::kLayer);
  constexpr NarrowPlan plan = Config::kPlan;
  const Pass pass = specialised<kActivation>(arguments.pass);
  const Side &read = kTransposed ? p.output : p.input, &write = kTransposed ? p.input : p.output;
  Digits digits{blockIdx.x};
  const int first_group = digits.take(p.groups / plan.span.groups) * plan.span.groups;
  const int part = digits.take(arguments.parts), instance = digits.rest;
  const Block block(p, pass, plan, instance, first_group);
  Copier copier(plan.span, read, read.channels / p.groups, first_group);
  // Where the first row of the GEMM reads and writes.
  const int first_read =
      kTransposed ? p.padding / p.stride - (plan.taps - 1) * p.dilation : -p.padding;
  const int first_written = kTransposed ? -(p.padding % p.stride) : 0;
  const int rows = ceil_div(write.steps - first_written, kTransposed ? plan.phases : 1);
  const int stride = kTransposed ? 1 : p.stride, reach = (plan.taps - 1) * p.dilation;

  // One span of one tile.
  struct Stage {
    int example, first_row, channel_chunk;
  };
  const auto stage_at = [&](uint32_t tile, int chunk) {
    const uint32_t tiles = arguments.tiles_per_row;
    return Stage{int(tile / tiles), int(tile % tiles) * plan.rows(), chunk};
  };
  const auto row_of = [&](const Stage& stage) {
    return int64_t(instance) * p.rows + stage.example;
  };
  const uint32_t spans = ptx::shared_address(narrow_shared);
  const auto start_copy = [&](const Stage& stage, int slot) {
    if (stage.example < p.rows) {
      copier.start(spans + slot * plan.span.bytes(), row_of(stage),
                   stage.first_row * stride + first_read, (rows - stage.first_row) * stride + reach,
                   stage.channel_chunk * plan.span.channels);
    }
    ptx::cp_async_commit_group();
  };

  if constexpr (!Copier::kFillsGranules) {
    for (int at = threadIdx.x * 16; at < plan.weights_start(); at += kNarrowThreads * 16)
      ptx::store_shared(spans + at, uint4{});
    __syncthreads();
  }
  uint32_t tile = part;
  Stage next = stage_at(tile, 0);
  start_copy(next, !Copier::kInPlace);
  block.lay_out_weights();

  typename Block::Accumulators acc = {};
  for (int slot = 0; next.example < p.rows; slot ^= Copier::kInPlace) {
    const Stage now = next;
    const bool is_last = ++next.channel_chunk == plan.channel_chunks;
    if (is_last) next = stage_at(tile += arguments.parts, 0);
    copier.finish(spans);
    __syncthreads();
    start_copy(next, slot ^ 1);
    if (!block.has_work(rows - now.first_row)) continue;
    const int first = now.first_row * plan.phases + first_written;
#pragma unroll 1
    for (int chunk = 0; chunk < plan.column_chunks; ++chunk) {
      block.multiply(acc, spans + slot * plan.span.bytes(), now.channel_chunk, chunk);
      if (!is_last) break;
      block.store(acc, row_of(now), first, chunk);
#pragma unroll
      for (int i = 0; i < plan.row_tiles * plan.column_tiles * 4; ++i)
        acc[i / 4 / plan.column_tiles][i / 4 % plan.column_tiles][i % 4] = 0.f;
    }
  }
}

}  // namespace seqops::conv

// How the narrow kernels divide their work and their shared memory. They serve 16-bit layers whose
// weights fit in shared memory, and are bound by memory: a block streams tiles of positions through
// two buffers, and reads each position once for all taps. Each is compiled for one layer and plan.
#pragma once

#include "conv/kernels/arguments.h"

namespace seqops::conv {

constexpr int kNarrowWarps = 8, kNarrowThreads = 32 * kNarrowWarps;
// Every card has this much for a block, and the large ones for two.
constexpr int kNarrowSharedBytes = 99 * 1024;
// An MMA's K is two granules, each of eight channels of one tap.
constexpr int kGranule = 8;

// A run of one side's positions in shared memory, one to a line, for each of some groups. Lines
// that lie `stride` apart are neighbours there, and an odd pitch puts them in different banks.
struct Span {
  int groups, channels, lines, stride;
  int is_staged;  // whether the data comes channels first, into a buffer of the same size

  constexpr int granules() const { return ceil_div(channels, kGranule); }
  constexpr int pitch() const { return (granules() | 1) * kVectorBytes; }
  constexpr int phase_bytes() const { return ceil_div(lines, stride) * pitch(); }
  constexpr int group_bytes() const { return stride * phase_bytes(); }
  constexpr int vectors_per_channel() const { return ceil_div(lines + 7, 8) | 1; }
  constexpr int bytes() const {
    return groups *
           std::max(group_bytes(), is_staged * channels * vectors_per_channel() * kVectorBytes);
  }
  constexpr int offset(int line) const {
    return line % stride * phase_bytes() + line / stride * pitch();
  }
  // Of a granule of the first window, whose taps lie `dilation` apart.
  constexpr int window_offset(int granule, int dilation) const {
    return offset(granule / granules() * dilation) + granule % granules() * kVectorBytes;
  }

  constexpr int copy_bytes() const { return access_bytes(2 * channels); }
  constexpr int copies_per_line() const { return groups * 2 * channels / copy_bytes(); }
  constexpr int lines_at_once() const {
    return kNarrowThreads / copies_per_line() / stride * stride;
  }
};

// Row q of the GEMM reads `taps` lines from q * stride on. A transposed pass reads with no stride.
// It writes that many positions from each row, its `phases`, which lie side by side as columns.
//
// Some phases may lack the first tap. That tap is then the head, and has MMAs of its own.
//
// A slab's row tiles may be interleaved, so that neighbouring rows lie in neighbouring tiles. What
// a tile reads for one tap, the tile before it then reads for the next, and one load serves both.
struct NarrowPlan {
  Span span;
  int taps, phases, head_phases;
  int channel_chunks;  // a tile's channels come in this many spans
  int slabs;           // a warp takes one of these, of one group, through all column chunks
  int row_tiles, column_tiles, column_chunks;  // of MMAs, for a slab
  int is_interleaved;

  constexpr int rows() const { return slabs * 16 * row_tiles; }
  constexpr int head_granules() const { return head_phases < phases ? span.granules() : 0; }
  constexpr int tail_granules() const { return taps * span.granules() - head_granules(); }
  constexpr int head_steps() const { return ceil_div(head_granules(), 2); }
  constexpr int steps() const { return head_steps() + ceil_div(tail_granules(), 2); }

  // Shared memory holds two spans, the weights [group][channel chunk][column chunk][step][column
  // tile] as B fragments, and the bias [group][column].
  static constexpr int kFragmentBytes = 256;
  constexpr int fragments() const {
    return span.groups * channel_chunks * column_chunks * steps() * column_tiles;
  }
  constexpr int weights_start() const { return 2 * span.bytes(); }
  constexpr int columns() const { return column_chunks * column_tiles * 8; }
  constexpr int bias_start() const { return weights_start() + fragments() * kFragmentBytes; }
  constexpr int shared_bytes() const { return bias_start() + span.groups * columns() * 4; }
};

struct NarrowArguments {
  Problem problem;
  Pass pass;
  int tiles_per_row, parts;  // each of `parts` blocks takes every so many of all tiles
};

// For the weight gradient, a row of the GEMM is a channel of a tap, and K runs over positions. A
// warp has one chunk of rows and one of columns, of one group, for one split of a tile's positions.
struct NarrowGradientPlan {
  Span input, output;
  int column_blocks;  // that share out the output channels of a single group
  int row_tiles, row_chunks, column_tiles, column_chunks, splits;

  constexpr int warps_per_split() const { return input.groups * row_chunks * column_chunks; }
  constexpr int stage_bytes() const { return input.bytes() + output.bytes(); }
  // At the end the splits add up their accumulators in the stages' place.
  constexpr int shared_bytes() const {
    return std::max(2 * stage_bytes(),
                    (splits > 1) * warps_per_split() * row_tiles * column_tiles * 512);
  }
};

struct NarrowGradientArguments {
  Problem problem;
  WeightSums sums;
};

}  // namespace seqops::conv

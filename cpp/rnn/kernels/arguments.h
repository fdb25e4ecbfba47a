// The arguments of the recurrence, shared by all its kernels.
//
// G instances, B rows, T steps, D directions, H units (1, 2, 4 or a multiple of 8), n gates. Each
// pair of an instance and a direction has its own weights, and is called a layer here. Pointers
// without a type hold elements of `format`.
#pragma once

#include "device/common.h"

namespace seqops::rnn {

// All that the planner and the launchers know of a cell.
struct CellCounts {
  int gates;   // each has a block of w_hh
  int biases;  // one for each gate, and one more if a gate's two sides stay apart
};

constexpr CellCounts kLstm{4, 4}, kGru{3, 4}, kElman{1, 1};

// In the streamed and wide kernels. Each of their counters in L2 has a line to itself.
constexpr int kUnitsPerThread = 4, kCounterBytes = 128;

// What a plan depends on. T is not part of it, so that one kernel serves every length.
struct Shape {
  int gates, biases;
  Format format;
  bool backward;  // the gradient pass
  int instances, rows, directions, units;
  // The fused kernel takes only the cells of cells.cuh. Going forward it needs x itself, of
  // `inputs` columns, and no other kernel can then run. Only there is `saves` set, for training.
  bool may_fuse, saves;
  int inputs;

  constexpr int layers() const { return instances * directions; }
#ifndef __CUDACC_RTC__
  auto operator<=>(const Shape&) const = default;
#endif
};

// Counts off the steps in chunks, for two kernels that run side by side. The input's GEMM tells a
// forward pass how far it has come, and a backward pass tells the GEMM for the weights' gradients.
struct Progress {
  uint32_t* counters;  // one for each chunk, or null
  int chunk_steps;
  int announcers;     // so many raise each counter
  int missing_steps;  // of the first chunk, going forward
};

struct Problem : Shape {
  int steps;
  float clip;    // of the cell state, for a cell that clips
  bool reverse;  // the first direction runs backwards in time, as the second always does
  // The last few units only round H up. They copy the weights into a real unit, and so are NaN only
  // where it is. The weights out of them are zeros, which an infinite h would turn into NaN: a cell
  // that can have one holds these units at zero.
  int padding_units;

  const void* weights;     // [G, D, H, n*H]
  const float* bias;       // [G, D, biases*H], or null
  const int32_t* lengths;  // [G, B], or null
  const uint8_t* resets;   // [G, B, T], or null

  // Forward reads the input side of the gates, and may write saved gates over it. Backward reads
  // saved gates, and may write their gradients over them.
  const void* gates_in;  // [G, B, T, D, H, n]: a unit's gates lie together, for wide accesses
  void* gates_out;       // null in inference
  const void* extra_in;  // [G, B, T, D, H], where the cell has one
  void* extra_out;
  void* h_prev;  // [G, B, T, D, H]: the h that each step read, which forward saves
  void* y;       // [G, B, T, D, H]: forward writes outputs, backward reads their gradients

  // For the fused kernel going forward, in place of `gates_in`.
  const void* x;              // [G, B, T, I], in whole vectors
  const void* input_weights;  // [G, D, I, n*H]

  // For a pair of layers, which pair.cuh explains: how many gates have an input side, and where
  // backward writes that side's gradient. For a single layer, 0 and null.
  int pair_input_gates;
  void* input_gradient;

  // [G, B, D, H]. Forward goes from the initial state (null for zeros) to the final one, and
  // backward from the final state's gradient to the initial one's.
  const float *h_in, *c_in;
  float *h_out, *c_out;
  float* bias_gradient;  // [G, B, D, biases*H]

  Progress progress;
  char* workspace;
  int64_t workspace_bytes;
};

}  // namespace seqops::rnn

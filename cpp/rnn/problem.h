// The arguments of the recurrence, shared by all its kernels.
//
// G instances, B rows, T steps, D directions, H units (1, 2, 4 or a multiple of 8), n gates. Each
// pair of an instance and a direction has its own weights, and is called a layer here. Pointers
// without a type hold elements of `format`.
#pragma once

#include <string_view>

#include "host/launch.h"

namespace seqops::rnn {

enum class CellKind { kLstm, kGru, kElman };

constexpr int gate_count(CellKind cell) {
  return cell == CellKind::kLstm ? 4 : cell == CellKind::kGru ? 3 : 1;
}

inline CellKind cell_named(std::string_view name) {
  return name == "lstm" ? CellKind::kLstm : name == "gru" ? CellKind::kGru : CellKind::kElman;
}

struct CellOptions {
  bool relu;
  float clip;  // infinite for none
};

struct Shape {
  CellKind cell;
  Format format;
  bool backward;  // the gradient pass
  int instances, rows, steps, directions, units;

  constexpr int gates() const { return gate_count(cell); }
  constexpr int biases() const { return gates() + (cell == CellKind::kGru); }
  constexpr int layers() const { return instances * directions; }
  auto operator<=>(const Shape&) const = default;
};

struct Problem : Shape {
  CellOptions options;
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
  void*
      h_prev;  // [G, B, T, D, H]: the h that each step read. Forward writes it, backward reads it.
  void* y;     // [G, B, T, D, H]: forward writes outputs, backward reads their gradients

  // [G, B, D, H]. Forward goes from the initial state (null for zeros) to the final one, and
  // backward from the final state's gradient to the initial one's.
  const float *h_in, *c_in;
  float *h_out, *c_out;
  float* bias_gradient;  // [G, B, D, biases*H]

  char* workspace;
  int64_t workspace_bytes;

  // For a kernel whose threads take `units_per_thread` units each.
  void require_aligned_units(int units_per_thread) const {
    const int bytes = units_per_thread * element_bytes(format);
    require_aligned(bytes * gates(), {gates_in, gates_out});
    require_aligned(bytes, {extra_in, extra_out, h_prev, y});
    require_aligned(units_per_thread * sizeof(float),
                    {bias, h_in, c_in, h_out, c_out, bias_gradient});
    require_aligned(16, {workspace});
  }
};

}  // namespace seqops::rnn

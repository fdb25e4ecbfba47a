// How the fused kernel divides its work, its shared memory and its workspace.
//
// A cluster of `blocks` blocks, or a single one, takes a tile of `rows` rows through all steps. The
// rows are the N of its wgmmas, and the weights their A operand: w_hh in registers, and w_ih in
// shared memory. A matrix is 64 of M.
//
//              M                  K                   what crosses between blocks
//   forward    own units' gates   x, then all units   h goes to all
//   backward   all units          own units' gates    partial sums go to the units' owners
#pragma once

#include "device/tensor_map.h"
#include "device/tile_sizes.h"
#include "rnn/kernels/arguments.h"

namespace seqops::rnn {

constexpr int kMatrixRows = 64, kWgmmaBytes = 32;  // a wgmma's M and K
constexpr int kMatrixPanelBytes = kMatrixRows * kLineBytes;
constexpr int kOutputStages = 2, kFusedBarrierBytes = 256;

// The arrays that move between global and shared memory, in the order that they have in a buffer.
enum Sequence {
  kGatesSequence,
  kExtraSequence,
  kYSequence,
  kHPrevSequence,
  kXSequence,
  kSequences
};

// It has only ints, and is compiled into the kernel.
struct FusedPlan {
  int backward, saves, element_bytes, gates, biases, units, inputs;  // as in the Shape
  int blocks, groups, rows;  // `groups` counts a block's warpgroups that multiply
  int stages;                // of the ring that steps are loaded into
  int resident_blocks;       // on one multiprocessor

  // A thread has two rows of each matrix, and a quarter of the tile's rows.
  constexpr int units_per_thread() const { return blocks > 1 ? 1 : 2; }
  constexpr int rows_per_thread() const { return rows / 4; }
  constexpr int own_units() const { return 32 * units_per_thread() * groups; }
  constexpr int threads() const { return 128 * (groups + 1); }
  // Whether the last gate's two sides stay apart, as in a GRU.
  constexpr bool has_split_gate() const { return biases > gates; }

  // Of each weight that a warpgroup multiplies. Their wgmmas take the matrices in turn.
  constexpr int matrices() const {
    return ceil_div(backward ? blocks : gates * units_per_thread(), 2);
  }
  constexpr int wgmmas(int k) const {
    return matrices() * ceil_div(k * element_bytes, kWgmmaBytes);
  }
  constexpr int hidden_wgmmas() const { return wgmmas(backward ? own_units() * biases : units); }
  constexpr int input_wgmmas() const { return wgmmas(inputs); }

  // For each block of each layer, the workspace holds w_hh [wgmma][thread], and then w_ih
  // [warpgroup][matrix][panel].
  constexpr int held_bytes() const { return hidden_wgmmas() * 128 * groups * kVectorBytes; }
  constexpr int input_matrix_bytes() const { return panels(kXSequence) * kMatrixPanelBytes; }
  constexpr int input_weight_bytes() const { return groups * matrices() * input_matrix_bytes(); }
  constexpr int weight_bytes() const { return held_bytes() + input_weight_bytes(); }

  // Sets of sequences, with a bit for each. Backward, the results overwrite what was loaded.
  static constexpr int kSaved = 1 << kGatesSequence | 1 << kExtraSequence | 1 << kHPrevSequence;
  constexpr int loaded() const {
    if (!backward) return 1 << kXSequence;
    return (kSaved | 1 << kYSequence) ^ !has_split_gate() << kHPrevSequence;
  }
  constexpr int stored() const {
    if (!backward) return saves * kSaved | 1 << kYSequence;
    return 1 << kGatesSequence | has_split_gate() << kExtraSequence;
  }

  constexpr int panel_bytes() const { return rows * kLineBytes; }
  constexpr int panels(int sequence) const {
    const int own = own_units() * (sequence == kGatesSequence ? gates : 1);
    return ceil_div((sequence == kXSequence ? inputs : own) * element_bytes, kLineBytes);
  }
  // Where a sequence starts in a buffer of `set`. That of kSequences is the buffer's size.
  constexpr int offset(int set, int sequence = kSequences) const {
    int count = 0;
    for (int before = 0; before < sequence; ++before) count += (set >> before & 1) * panels(before);
    return count * panel_bytes();
  }

  // One of two copies of what passes from step to step: all of h, or the other blocks' sums.
  constexpr int exchange_bytes() const {
    return (blocks - backward) * panels(kYSequence) * panel_bytes();
  }

  // Shared memory holds w_ih, the exchange, a panel of zeros, the stages, forward a ring for the
  // results, and the barriers.
  constexpr int exchange_start() const { return input_weight_bytes(); }
  constexpr int zeros_start() const { return exchange_start() + 2 * exchange_bytes(); }
  constexpr int stages_start() const { return zeros_start() + panel_bytes(); }
  constexpr int outputs_start() const { return stages_start() + stages * offset(loaded()); }
  constexpr int barriers_start() const {
    return outputs_start() + !backward * kOutputStages * offset(stored());
  }
  constexpr int shared_bytes() const { return barriers_start() + kFusedBarrierBytes; }

  // setmaxnreg moves registers from the warpgroup that copies to those that multiply.
  static constexpr int kCopierRegisters = 24, kMostRegisters = 240;
  constexpr int launch_registers() const {
    return std::min(65536 / resident_blocks / threads() / 8 * 8, kMostRegisters);
  }
  constexpr int cell_registers() const {
    const int all = launch_registers() * (groups + 1) - kCopierRegisters;
    return std::min(all / groups / 8 * 8, kMostRegisters);
  }
};

struct FusedArguments {
  TensorMap sequences[kSequences];
  Problem problem;
  int clusters_per_layer;
};

}  // namespace seqops::rnn

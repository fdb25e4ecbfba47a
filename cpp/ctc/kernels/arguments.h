// The arguments of the CTC kernels.
//
// B rows (of all instances), T frames, V classes, L labels. A row's lattice has L + 1 pairs of
// states: pair j is the blank before label j, and that label. The last pair has only its blank.
#pragma once

#include "device/common.h"

namespace seqops::ctc {

struct Problem {
  Format format;
  int64_t rows;
  int frames, classes, labels, blank;
  bool apply_softmax;

  const void* logits;           // [B, T, V]
  const int32_t* label_values;  // [B, L]
  const int32_t* frame_counts;  // [B]
  const int32_t* label_counts;  // [B]

  float* emissions;     // [B, T, L + 1]: log-probabilities of each label, then of the blank
  float2* normalisers;  // [B, T]: a frame's largest logit, and the log of its sum relative to that
  float2* edges;        // [B, 2 directions, 2, T], if a lattice has more pairs than a block threads

  // Python has checked these values. Clamping again keeps every access in bounds regardless.
  constexpr int frames_of(int64_t row) const { return std::clamp(frame_counts[row], 0, frames); }
  constexpr int labels_of(int64_t row) const { return std::clamp(label_counts[row], 0, labels); }
  constexpr int label(int64_t row, int j) const {
    return std::clamp(label_values[row * labels + j], 0, classes - 1);
  }
};

// Probabilities, as `Scaled` numbers, that the gradient needs. Null when it is not wanted.
struct Tables {
  float2* alpha;  // [B, T, L]: of reaching a label at a frame, its emission included
  float2* beta;   // [B, T, L]: of finishing from there
  float2* total;  // [B]
};

struct LossArguments {
  Problem problem;
  Tables tables;
  float* loss;  // [B]
};

struct GradientArguments {
  Problem problem;
  Tables tables;
  const float* loss_gradient;  // [B]
  void* gradient;              // [B, T, V]
};

struct AlignArguments {
  Problem problem;
  uint8_t* choices;        // [B, T, L + 1], scratch space
  int32_t* path;           // [B, T]
  float* log_probability;  // [B]
};

// A block walks this many pairs at once, and longer lattices in strips.
constexpr int kStripPairs = 1024;
// The floats of `edges` for one frame of one row.
constexpr int kEdgeFloats = 2 * 2 * sizeof(float2) / sizeof(float);
// The passes over frames have a warp for each, and the gradient's for each kSpan classes.
constexpr int kWarps = 4, kSpan = 1024;

}  // namespace seqops::ctc

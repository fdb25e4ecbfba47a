// Walks one row's lattice through time, a pair of states per thread. The loss sums over paths and
// the alignment keeps the best; a `Walker` supplies that difference:
//
//   Value, zero(), one()       what a state holds
//   step(...)                  advances a pair by a frame
//   tidy(value)                called every few frames
//   finish(blank, label)       gets the two states that can end a path
//
// Walked backwards, with its labels reversed too, the lattice obeys the same rule.
#pragma once

#include "ctc/kernels/arguments.h"
#include "device/ptx.cuh"

namespace seqops::ctc {

// Emissions are loaded this many frames ahead.
constexpr int kFramesAhead = 8;

// With kStrips, the labels at the end of one strip reach the next through `edges`.
template <bool kStrips, class Walker>
__device__ void walk_lattice(const Problem& p, int64_t row, bool backwards, Walker walker) {
  using Value = typename Walker::Value;
  __shared__ Value passed[2][kStripPairs + 1];
  const int frames = p.frames_of(row), labels = p.labels_of(row), thread = threadIdx.x;
  const int first_frame = backwards ? frames - 1 : 0, direction = backwards ? -1 : 1;
  const int64_t stride = int64_t(direction) * (p.labels + 1);
  const float* blanks = p.emissions + (row * p.frames + first_frame) * (p.labels + 1) + p.labels;
  Value* edges = reinterpret_cast<Value*>(p.edges + (2 * row + backwards) * 2 * p.frames);

  for (int first = 0, strip = 0; first <= labels; first += kStripPairs, ++strip) {
    const int threads = min(round_up(labels + 1 - first, 32), kStripPairs), j = first + thread;
    if (thread >= threads) return;
    const bool has_label = j < labels;
    const int own = has_label ? (backwards ? labels - 1 - j : j) : p.labels;
    const bool may_skip = has_label && j > 0 && p.label(row, own) != p.label(row, own - direction);
    const Value* edge_in = edges + (strip + 1) % 2 * p.frames;
    Value* edge_out = edges + strip % 2 * p.frames;

    struct Inputs {
      float blank[kFramesAhead], label[kFramesAhead];
      Value edge[kStrips ? kFramesAhead : 1];
    };
    const auto fetch = [&](int start) {
      Inputs in{};
      const float* at = blanks + start * stride;
#pragma unroll
      for (int i = 0; i < kFramesAhead; ++i, at += stride) {
        if (start + i >= frames) continue;
        in.blank[i] = at[0], in.label[i] = at[own - p.labels];
        if constexpr (kStrips)
          in.edge[i] = strip > 0 && thread == 0 ? edge_in[start + i] : Walker::zero();
      }
      return in;
    };

    Value blank = j == 0 ? Walker::one() : Walker::zero();
    Value label = Walker::zero(), before = Walker::zero();
    if (thread == 0) passed[0][0] = passed[1][0] = Walker::zero();
    walker.begin(row, first_frame, direction, j, own, has_label);
    Inputs next = fetch(0);
    for (int start = 0; start < frames; start += kFramesAhead) {
      const Inputs in = next;
      next = fetch(start + kFramesAhead);
#pragma unroll
      for (int i = 0; i < kFramesAhead; ++i) {
        if (start + i >= frames) break;
        walker.step(blank, label, before, may_skip, in.blank[i], in.label[i]);
        if (i == kFramesAhead - 1) blank = Walker::tidy(blank), label = Walker::tidy(label);
        passed[i % 2][thread + 1] = label;
        if constexpr (kStrips) {
          if (thread == 0) passed[i % 2][0] = in.edge[i];
          if (thread == kStripPairs - 1) edge_out[start + i] = label;
        }
        ptx::bar_sync(1, threads);
        before = passed[i % 2][thread];
      }
    }
    if (j == labels) walker.finish(row, blank, before);
    if (kStrips && threads == kStripPairs) __syncthreads();
  }
}

}  // namespace seqops::ctc

#include <tuple>

#include "ctc/launchers.h"
#include "parts.h"

namespace seqops::ctc {

void lattices(Format format, Stream& stream) {
  if (format == Format::kFloat32) return;  // runs the same kernels as kTensorFloat32
  for (const auto& [rows, frames, classes, labels] :
       {std::tuple{7, 40, 33, 7}, {3, 50, 1032, 35}, {1, 1040, 9, kStripPairs + 6}}) {
    // The walk reads no logits, and a long one is slow under racecheck.
    if (labels > kStripPairs && format != Format::kTensorFloat32) continue;
    Buffers buffers;
    const int all_frames = rows * frames;
    const Problem p{format,
                    rows,
                    frames,
                    classes,
                    labels,
                    0,
                    true,
                    buffers.elements(format, all_frames * classes),
                    buffers.repeated<int32_t>(rows * labels, {1, 2, INT32_MAX, 3, -5, 4, classes}),
                    buffers.wild_lengths(rows, frames),
                    buffers.wild_lengths(rows, labels),
                    buffers.zeros<float>(all_frames * (labels + 1)),
                    buffers.zeros<float2>(all_frames),
                    labels >= kStripPairs ? buffers.zeros<float2>(4 * all_frames) : nullptr};
    const Tables tables{buffers.zeros<float2>(all_frames * labels),
                        buffers.zeros<float2>(all_frames * labels), buffers.zeros<float2>(rows)};
    float* scores = buffers.zeros<float>(rows);
    sum_paths({p, tables, scores}, stream);
    logit_gradient({p, tables, scores, buffers.elements(format, all_frames * classes)}, stream);
    best_path({p, buffers.zeros<uint8_t>(all_frames * (labels + 1)),
               buffers.zeros<int32_t>(all_frames), scores},
              stream);
  }
}

}  // namespace seqops::ctc

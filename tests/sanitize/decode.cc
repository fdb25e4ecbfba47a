#include "decode/launchers.h"
#include "parts.h"

namespace seqops::decode {

void searches(Format format, Stream& stream) {
  if (format == Format::kFloat32) return;  // runs the same kernels as kTensorFloat32
  constexpr int kRows = 7, kFrames = 6, kSlots = 9, kStates = 5, kNodes = 4;
  for (const Words words : {Words::kNone, Words::kSpelled, Words::kTokens}) {
    for (const auto& [width, classes] : {std::pair{5, 1030}, {kMaxBeamWidth, 9}}) {
      Buffers buffers;
      const int frames = kRows * kFrames, slots = kRows * width;
      const auto integers = [&](int count) { return buffers.zeros<int32_t>(count); };
      // Tables that lead out of themselves.
      const Model model{
          buffers.repeated<Header>(1, {{kSlots - 1, 3, 1, 0.f, 9.f}}),
          buffers.repeated<Arc>(kSlots, {{~0, 1, 2}, {~2, 2, 77}, {0, 1, -8}, {3, 2, 99}, {0, -1}}),
          buffers.repeated<Backoff>(kStates, {{4}, {-3}, {INT32_MAX}}),
          buffers.repeated<Node>(kNodes, {{0, 0}, {1, 1}, {2, 0, 0, 0, {~0u, 5}}, {-1, 0}}),
          buffers.repeated<Class>(classes, {{0, 0}, {2, 2}, {2, 77}, {3, -5}, {1, 0}}),
          kSlots,
          kStates,
          kNodes,
          buffers.repeated<float>(kRows, {0.5f}),
          buffers.repeated<float>(kRows, {1.f})};
      const Prefix wild{{1, 2}, {0, 0}, INT32_MAX, -4, INT32_MAX, 50};
      search({format,
              words,
              kRows,
              kRows,
              kFrames,
              classes,
              0,
              width,
              buffers.elements(format, frames * classes),
              buffers.wild_lengths(kRows, kFrames),
              buffers.zeros<float>(frames),
              buffers.zeros<float>(frames),
              buffers.wild_lengths(frames, classes),
              buffers.repeated<Prefix>(slots, {{{0, 0}, {1, 0}, -1, 3, kNoHotword, kRoot}, wild}),
              buffers.repeated<Scores>(slots, {{0, -1, 0}, {-2, -3, 0}}),
              model,
              buffers.zeros<Link>(slots * kFrames),
              buffers.zeros<Prefix>(slots),
              buffers.zeros<Scores>(slots),
              buffers.zeros<float>(slots),
              integers(slots),
              integers(slots * kFrames),
              integers(slots * kFrames)},
             stream);
    }
  }
}

}  // namespace seqops::decode

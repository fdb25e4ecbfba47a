#include "ctc/launchers.h"

namespace seqops::ctc {
namespace {

// How many classes a thread moves at once: a vector's worth, if frames are long enough and all
// start where they can.
int classes_at_once(const Problem& p, const void* gradient = nullptr) {
  const int wide = vector_width(p.format);
  const bool aligned = is_aligned(p.logits, kVectorBytes) && is_aligned(gradient, kVectorBytes);
  return p.classes > 128 && p.classes % wide == 0 && aligned ? wide : 1;
}

void gather_emissions(const Problem& p, Stream& stream) {
  stream.launch({"ctc/kernels/emissions.cuh",
                 instantiation("ctc::frame_emissions", element_name(p.format), classes_at_once(p))},
                {p.rows * ceil_div(p.frames, kWarps), 32 * kWarps}, p);
}

template <class Arguments>
void walk_lattices(const char* header, const char* kernel, int directions,
                   const Arguments& arguments, Stream& stream) {
  const Problem& p = arguments.problem;
  const bool strips = p.labels >= kStripPairs;
  if (strips && p.rows > 0 && !p.edges) throw std::runtime_error("a long lattice has no edges");
  gather_emissions(p, stream);
  const Grid grid{.blocks = p.rows,
                  .threads = std::min(round_up(p.labels + 1, 32), kStripPairs),
                  .blocks_y = directions};
  const auto walk = [&](bool in_strips) {
    stream.launch({header, instantiation(kernel, in_strips)}, grid, arguments);
  };
  stream.by_length(strips, [&] { walk(true); }, [&] { walk(false); });
}

}  // namespace

void sum_paths(const LossArguments& arguments, Stream& stream) {
  walk_lattices("ctc/kernels/loss.cuh", "ctc::sum_lattice", arguments.tables.beta ? 2 : 1,
                arguments, stream);
}

void best_path(const AlignArguments& arguments, Stream& stream) {
  walk_lattices("ctc/kernels/align.cuh", "ctc::best_lattice", 1, arguments, stream);
  stream.launch({"ctc/kernels/trace_back.cuh", "ctc::trace_back"}, {arguments.problem.rows, 32},
                arguments);
}

void logit_gradient(const GradientArguments& arguments, Stream& stream) {
  const Problem& p = arguments.problem;
  const int64_t blocks = p.rows * ceil_div(p.frames, kWarps) * ceil_div(p.classes, kSpan);
  stream.launch(
      {"ctc/kernels/gradient.cuh", instantiation("ctc::frame_gradient", element_name(p.format),
                                                 classes_at_once(p, arguments.gradient))},
      {blocks, 32 * kWarps}, arguments);
}

}  // namespace seqops::ctc

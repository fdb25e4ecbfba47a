#include "decode/launchers.h"

namespace seqops::decode {

void search(const Problem& p, Stream& stream) {
  if (p.width > kMaxBeamWidth) throw std::runtime_error("the beam is too wide for the kernel");
  stream.require_aligned(kVectorBytes, {p.model.arcs, p.model.nodes});
  stream.require_aligned(alignof(Backoff), {p.model.backoffs, p.model.classes});
  const std::string words = enumerator("decode::Words", p.words);
  stream.launch({"decode/kernels/beam_search.cuh",
                 instantiation("decode::beam_search", element_name(p.format), words)},
                {p.rows, kThreads}, p);
}

}  // namespace seqops::decode

// The beam search's handler, which jax_seqops/_decode/primitives.py calls.
#include "decode/launchers.h"
#include "host/handler.h"

namespace seqops::decode {
namespace {

// Python keeps a struct's members along an array's last axis.
template <class Struct, class Member>
Struct* structs(const Buffer<Member>& buffer) {
  return reinterpret_cast<Struct*>(buffer.data());
}

void beam_search(const Call& call, In<AnyFloat> logits, In<int32_t> frame_counts, In<float> largest,
                 In<float> log_sum, In<int32_t> best_class, In<int32_t> first_prefixes,
                 In<float> first_scores, In<float> weights, In<float> word_bonuses,
                 In<int32_t> header, In<int32_t> arcs, In<int32_t> backoffs, In<int32_t> nodes,
                 In<int32_t> classes, Out<int32_t> links, Out<int32_t> prefixes, Out<float> scores,
                 Out<float> final_scores, Out<int32_t> origins, Out<int32_t> tokens,
                 Out<int32_t> starts) {
  const Words words = call.integer("tokens_are_words") ? Words::kTokens : Words::kSpelled;
  search({.format = logits.format(),
          .words = header.bytes() ? words : Words::kNone,
          .rows = logits.instances() * logits.rows(),
          .instance_rows = logits.rows(),
          .frames = int(logits.size(1)),
          .classes = int(logits.size(2)),
          .blank = int(call.integer("blank")),
          .width = int(first_scores.size(1)),
          .logits = logits.data(),
          .frame_counts = frame_counts.data(),
          .largest = largest.data(),
          .log_sum = log_sum.data(),
          .best_class = best_class.data(),
          .first_prefixes = structs<Prefix>(first_prefixes),
          .first_scores = structs<Scores>(first_scores),
          .model = {structs<Header>(header), structs<Arc>(arcs), structs<Backoff>(backoffs),
                    structs<Node>(nodes), structs<Class>(classes), int(call.integer("arcs")),
                    int(call.integer("backoffs")), int(call.integer("nodes")), weights.data(),
                    word_bonuses.data()},
          .links = structs<Link>(links),
          .prefixes = structs<Prefix>(prefixes),
          .scores = structs<Scores>(scores),
          .final_scores = final_scores.data(),
          .origins = origins.data(),
          .tokens = tokens.data(),
          .starts = starts.data()},
         call.stream);
}

}  // namespace

Handlers handlers() { return {{"beam_search", handler_for<beam_search>()}}; }

}  // namespace seqops::decode

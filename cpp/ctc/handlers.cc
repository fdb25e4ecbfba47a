// The CTC handlers, which jax_seqops/_ctc/primitives.py calls.
#include "ctc/launchers.h"
#include "host/handler.h"

namespace seqops::ctc {
namespace {

Problem problem_of(const Call& call, const In<AnyFloat>& logits, const In<int32_t>& labels,
                   const In<int32_t>& frame_counts, const In<int32_t>& label_counts) {
  return {.format = logits.format(),
          .rows = logits.instances() * logits.rows(),
          .frames = int(logits.size(1)),
          .classes = int(logits.size(2)),
          .labels = int(labels.size(1)),
          .blank = int(call.integer("blank")),
          .apply_softmax = bool(call.integer("apply_softmax")),
          .logits = logits.data(),
          .label_values = labels.data(),
          .frame_counts = frame_counts.data(),
          .label_counts = label_counts.data()};
}

void forward(const Call& call, In<AnyFloat> logits, In<int32_t> labels, In<int32_t> frame_counts,
             In<int32_t> label_counts, Out<float> emissions, Out<float2> edges, Out<float> loss,
             Out<float2> normalisers, Out<float2> alpha, Out<float2> beta, Out<float2> total) {
  Problem p = problem_of(call, logits, labels, frame_counts, label_counts);
  p.emissions = emissions.data(), p.edges = edges.data(), p.normalisers = normalisers.data();
  sum_paths({p, {alpha.data(), beta.data(), total.data()}, loss.data()}, call.stream);
}

void backward(const Call& call, In<AnyFloat> logits, In<int32_t> labels, In<int32_t> frame_counts,
              In<int32_t> label_counts, In<float2> normalisers, In<float2> alpha, In<float2> beta,
              In<float2> total, In<float> loss_gradient, Out<AnyFloat> gradient) {
  Problem p = problem_of(call, logits, labels, frame_counts, label_counts);
  p.normalisers = normalisers.data();
  logit_gradient(
      {p, {alpha.data(), beta.data(), total.data()}, loss_gradient.data(), gradient.data()},
      call.stream);
}

void align(const Call& call, In<AnyFloat> logits, In<int32_t> labels, In<int32_t> frame_counts,
           In<int32_t> label_counts, Out<float> emissions, Out<float2> edges, Out<uint8_t> choices,
           Out<int32_t> path, Out<float> log_probability) {
  Problem p = problem_of(call, logits, labels, frame_counts, label_counts);
  p.emissions = emissions.data(), p.edges = edges.data();
  best_path({p, choices.data(), path.data(), log_probability.data()}, call.stream);
}

}  // namespace

Handlers handlers() {
  return {{"ctc_forward", handler_for<forward>()},
          {"ctc_backward", handler_for<backward>()},
          {"ctc_align", handler_for<align>()}};
}

}  // namespace seqops::ctc

// The CTC handlers. jax_seqops/_ctc/primitives.py gives their buffers in the same order.
#include "ctc/problem.h"
#include "host/call.h"

namespace seqops::ctc {
namespace {

Problem read_operands(const Call& call) {
  const Tensor logits = call.operand(0), labels = call.operand(1);
  Problem p{};
  p.format = logits.format();
  p.rows = logits.instances() * logits.rows();
  p.frames = logits.size(1), p.classes = logits.size(2), p.labels = labels.size(1);
  p.blank = call.integer("blank");
  p.apply_softmax = call.integer("apply_softmax");
  p.logits = logits.data();
  p.label_values = labels.data<int32_t>();
  p.frame_counts = call.operand(2).data<int32_t>();
  p.label_counts = call.operand(3).data<int32_t>();
  return p;
}

// The first two results are scratch space for a walk through the lattice.
Problem read_walk(const Call& call) {
  Problem p = read_operands(call);
  p.emissions = call.result(0).data<float>();
  p.edges = call.result(1).data<float2>();
  if (p.labels >= kStripPairs && p.rows > 0 && !p.edges) throw std::runtime_error("no CTC edges");
  return p;
}

void forward(const Call& call) {
  Problem p = read_walk(call);
  p.normalisers = call.result(3).data<float2>();
  const Tables tables{call.result(4).data<float2>(), call.result(5).data<float2>(),
                      call.result(6).data<float2>()};
  gather_emissions(p, call.stream);
  sum_paths(p, tables, call.result(2).data<float>(), call.stream);
}

void backward(const Call& call) {
  Problem p = read_operands(call);
  p.normalisers = call.operand(4).data<float2>();
  const Tables tables{call.operand(5).data<float2>(), call.operand(6).data<float2>(),
                      call.operand(7).data<float2>()};
  logit_gradient(p, tables, call.operand(8).data<float>(), call.result(0).data(), call.stream);
}

void align(const Call& call) {
  const Problem p = read_walk(call);
  gather_emissions(p, call.stream);
  best_path(p, call.result(2).data<uint8_t>(), call.result(3).data<int32_t>(),
            call.result(4).data<float>(), call.stream);
}

}  // namespace
}  // namespace seqops::ctc

SEQOPS_DEFINE_HANDLER(seqops_ctc_forward, seqops::ctc::forward);
SEQOPS_DEFINE_HANDLER(seqops_ctc_backward, seqops::ctc::backward);
SEQOPS_DEFINE_HANDLER(seqops_ctc_align, seqops::ctc::align);

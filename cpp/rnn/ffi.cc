// The recurrent handlers. jax_seqops/_rnn/primitives.py gives their buffers in the same order.
#include <map>
#include <tuple>

#include "common/call.h"
#include "rnn/launchers.h"

namespace seqops::rnn {
namespace {

// Reads what both passes share: the first five operands, the attributes, and the workspace.
Problem read_common(const Call& call, bool backward) {
  const Tensor gates = call.operand(0), weights = call.operand(1);
  const Tensor workspace = call.result(call.results.size() - 1);
  Problem p{};
  p.cell = cell_named(call.text("cell"));
  p.format = gates.format(call.integer("exact"));
  p.backward = backward;
  p.groups = gates.groups(), p.rows = gates.size(0), p.steps = gates.size(1);
  p.directions = gates.size(2), p.units = weights.size(1);
  p.options = {bool(call.integer("relu")), call.real("cell_clip")};
  p.reverse = call.integer("reverse");
  p.gates_in = gates.data();
  p.weights = weights.data();
  p.bias = call.operand(2).data<float>();
  p.lengths = call.operand(3).data<int32_t>();
  p.resets = call.operand(4).data<uint8_t>();
  p.workspace = workspace.data<char>(), p.workspace_bytes = workspace.bytes();
  return p;
}

// The search takes longer than a short sequence does.
Plan remembered_plan(const Problem& problem, const Device& device, const Overrides& overrides) {
  constexpr size_t kMostPlans = 4096;
  thread_local std::map<std::tuple<Shape, int64_t, Device, Overrides>, Plan> known;
  const std::tuple key{Shape(problem), problem.workspace_bytes, device, overrides};
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostPlans) known.clear();
  const Plan plan = choose_plan(problem, device, problem.workspace_bytes, overrides);
  return known[key] = plan;
}

void run(const Call& call, const Problem& problem) {
  if (problem.groups == 0 || problem.rows == 0) return;
  // Few variants fit both passes of a layer, so a test can fix them for one pass alone.
  const bool free = call.text_override("rnn_pass") == (problem.backward ? "forward" : "backward");
  const auto fixed = [&](const char* name) { return free ? 0 : int(call.integer_override(name)); };
  const Overrides overrides{std::string(free ? "" : call.text_override("rnn_home")),
                            fixed("rnn_strand"), fixed("rnn_holding")};
  Device device = current_device();
  if (fixed("rnn_as_ampere")) {
    device = {device.multiprocessors, std::min(device.shared_bytes, 163 * 1024), 128};
  }
  const Plan plan = remembered_plan(problem, device, overrides);
  if (plan.home == Home::kStreamed) {
    run_streamed(problem, device, call.stream);
  } else {
    run_resident(problem, plan, call.stream);
  }
}

void forward(const Call& call) {
  Problem p = read_common(call, false);
  p.h_in = call.operand(5).data<float>();
  p.c_in = call.operand(6).data<float>();
  p.y = call.result(0).data();
  p.h_out = call.result(1).data<float>();
  p.c_out = call.result(2).data<float>();
  p.gates_out = call.result(3).data();
  p.seen = call.result(4).data();
  p.extra_out = call.result(5).data();
  run(call, p);
}

void backward(const Call& call) {
  Problem p = read_common(call, true);
  p.extra_in = call.operand(5).data();
  p.seen = call.operand(6).data();
  p.y = call.operand(7).data();
  p.h_in = call.operand(8).data<float>();
  p.c_in = call.operand(9).data<float>();
  p.gates_out = call.result(0).data();
  p.extra_out = call.result(1).data();
  p.bias_gradient = call.result(2).data<float>();
  p.h_out = call.result(3).data<float>();
  p.c_out = call.result(4).data<float>();
  run(call, p);
}

}  // namespace
}  // namespace seqops::rnn

SEQOPS_DEFINE_HANDLER(seqops_rnn_forward, seqops::rnn::forward);
SEQOPS_DEFINE_HANDLER(seqops_rnn_backward, seqops::rnn::backward);

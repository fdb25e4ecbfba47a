// The recurrent handlers. jax_seqops/_rnn/primitives.py gives their buffers in the same order.
#include <map>
#include <tuple>

#include "host/call.h"
#include "rnn/launchers.h"

namespace seqops::rnn {
namespace {

// Reads what both passes share: the first five operands, the attributes, and the workspace.
Problem read_common(const Call& call, bool backward) {
  const Tensor gates = call.operand(0);
  const Tensor workspace = call.result(call.results.size() - 1);
  Problem p{};
  p.cell = cell_named(call.text("cell"));
  p.format = gates.format(call.integer("exact"));
  p.backward = backward;
  p.instances = gates.instances(), p.rows = gates.rows(), p.steps = gates.size(1);
  p.directions = gates.size(2), p.units = gates.size(3) / p.gates();
  p.padding_units = call.has("padding_units") ? call.integer("padding_units") : 0;
  p.options = {bool(call.integer("relu")), call.real("cell_clip")};
  p.reverse = call.integer("reverse");
  p.gates_in = gates.data();
  p.weights = call.operand(1).data();
  p.bias = call.operand(2).data<float>();
  p.lengths = call.operand(3).data<int32_t>();
  p.resets = call.operand(4).data<uint8_t>();
  p.workspace = workspace.data<char>(), p.workspace_bytes = workspace.bytes();
  return p;
}

// The part of a problem that is `count` instances from `first` on, with the whole workspace.
Problem some_instances(Problem p, int first, int count) {
  const auto skip = [&]<class T>(T*& pointer, int64_t bytes_per_instance) {
    if (pointer) pointer = reinterpret_cast<T*>(uintptr_t(pointer) + first * bytes_per_instance);
  };
  const int64_t size = element_bytes(p.format), width = int64_t(p.directions) * p.units;
  const int64_t sequence = width * p.rows * p.steps * size, state = width * p.rows * sizeof(float);
  skip(p.weights, width * p.units * p.gates() * size);
  skip(p.bias, width * p.biases() * sizeof(float));
  skip(p.lengths, p.rows * sizeof(int32_t)), skip(p.resets, int64_t(p.rows) * p.steps);
  skip(p.gates_in, sequence * p.gates()), skip(p.gates_out, sequence * p.gates());
  skip(p.extra_in, sequence), skip(p.extra_out, sequence);
  skip(p.h_prev, sequence), skip(p.y, sequence);
  skip(p.h_in, state), skip(p.c_in, state), skip(p.h_out, state), skip(p.c_out, state);
  skip(p.bias_gradient, state * p.biases());
  p.instances = count;
  return p;
}

// Remembers the answers of one of the planner's searches, which take longer than a short sequence.
template <auto kSearch>
auto remembered(const Problem& problem, const Device& device, const Overrides& overrides) {
  constexpr size_t kMostAnswers = 4096;
  using Answer = decltype(kSearch(problem, device, 0, overrides));
  thread_local std::map<std::tuple<Shape, int64_t, Device, Overrides>, Answer> known;
  const std::tuple key{Shape(problem), problem.workspace_bytes, device, overrides};
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostAnswers) known.clear();
  const Answer answer = kSearch(problem, device, problem.workspace_bytes, overrides);
  return known[key] = answer;
}

void run(const Call& call, const Problem& problem) {
  if (problem.instances == 0 || problem.rows == 0) return;
  // Few variants fit both passes of a layer, so a test can fix them for one pass alone.
  const bool free = call.text_override("rnn_pass") == (problem.backward ? "forward" : "backward");
  const auto fixed = [&](const char* name) { return free ? 0 : int(call.integer_override(name)); };
  const Overrides overrides{std::string(free ? "" : call.text_override("rnn_scope")),
                            fixed("rnn_units_per_thread"), fixed("rnn_holding")};
  Device device = current_device();
  if (fixed("rnn_as_ampere")) {
    device = {device.multiprocessors, std::min(device.shared_bytes, 163 * 1024), 128};
  }
  const int at_once = remembered<instances_at_once>(problem, device, overrides);
  for (int first = 0; first < problem.instances; first += at_once) {
    const Problem some =
        some_instances(problem, first, std::min(at_once, problem.instances - first));
    const Plan plan = remembered<choose_plan>(some, device, overrides);
    if (plan.scope == Scope::kStreamed) {
      run_streamed(some, device, call.stream);
    } else {
      run_persistent(some, plan, call.stream);
    }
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
  p.h_prev = call.result(4).data();
  p.extra_out = call.result(5).data();
  run(call, p);
}

void backward(const Call& call) {
  Problem p = read_common(call, true);
  p.extra_in = call.operand(5).data();
  p.h_prev = call.operand(6).data();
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

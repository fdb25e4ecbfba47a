#include "rnn/launchers.h"

#include <tuple>

#include "host/memo.h"

namespace seqops::rnn {
namespace {

// Keeping an infinity through the three passes of "highest" would slow every step.
const char* math_of(const Problem& p) { return math_name(p.format, false); }

void require_aligned_units(const Problem& p, int units_per_thread, const Stream& stream) {
  const int bytes = units_per_thread * element_bytes(p.format);
  stream.require_aligned(bytes * p.gates, {p.gates_in, p.gates_out, p.input_gradient});
  stream.require_aligned(bytes, {p.extra_in, p.extra_out, p.h_prev, p.y});
  stream.require_aligned(units_per_thread * sizeof(float),
                         {p.bias, p.h_in, p.c_in, p.h_out, p.c_out, p.bias_gradient});
  stream.require_aligned(kVectorBytes, {p.workspace});
}

// What `specialised` tells the compiler of a built-in cell's problem.
std::string options_of(const Problem& p) {
  return constants({{"bool kPadsUnits", p.padding_units > 0},
                    {"bool kResets", p.resets != nullptr},
                    {"bool kWritesGates", p.gates_out != nullptr},
                    {"bool kAnnounces", p.progress.counters != nullptr}});
}

void clear_bias_gradient(const Problem& p, Stream& stream) {
  const int64_t floats = int64_t(p.layers()) * p.rows * p.biases * p.units;
  if (p.backward) stream.fill(p.bias_gradient, 0, floats * sizeof(float));
}

void run_wide(const Cell& cell, const Problem& p, const Plan& plan, Stream& stream) {
  require_aligned_units(p, kUnitsPerThread, stream);
  const Kernel kernel{"rnn/kernels/wide.cuh", "rnn::wide_recurrence<Config>",
                      config_for(cell.type, p, plan, options_of(p))};
  clear_bias_gradient(p, stream);
  in_wide_waves(p, plan, stream, [&](const Grid& grid, const WideArguments& arguments) {
    stream.launch(kernel, grid, arguments);
  });
}

void run_fused(const Cell& cell, const Problem& p, const Plan& plan, Stream& stream) {
  const FusedPlan& fused = plan.fused;
  require_aligned_units(p, fused.units_per_thread(), stream);
  const std::string config = config_for(
      cell.type, p, plan, options_of(p) + constants({{"bool kLengths", p.lengths != nullptr}}));
  clear_bias_gradient(p, stream);
  stream.launch({"rnn/kernels/fused_weights.cuh", "rnn::pack_fused_weights<Config>", config},
                {ceil_div(plan.weight_bytes / kVectorBytes, kPackingThreads), kPackingThreads}, p);

  const auto map = [&](const void* array, int columns, bool is_x = false) {
    const int64_t parts = int64_t(p.steps) * (is_x ? 1 : p.directions);
    return stream.tensor_map(array, p.format, {p.instances, p.rows, parts, columns},
                             {fused.rows, 1, is_x});
  };
  const FusedArguments arguments{
      {map(p.gates_out, p.units * p.gates), map(p.backward ? p.extra_in : p.extra_out, p.units),
       map(p.y, p.units), map(p.h_prev, p.units), map(p.x, p.inputs, true)},
      p,
      plan.groups_per_layer};
  const Grid grid{.blocks = int64_t(p.layers()) * plan.groups_per_layer * fused.blocks,
                  .threads = fused.threads(),
                  .shared_bytes = plan.shared_bytes,
                  .cluster = fused.blocks};
  stream.launch({"rnn/kernels/fused.cuh", "rnn::fused_recurrence<Config>", config}, grid,
                arguments);
}

void run_streamed(const Cell& cell, const Problem& p, Stream& stream) {
  const StreamedArguments arguments{p, streamed_plan(p, stream.device())};
  const StreamedPlan& plan = arguments.plan;
  if (plan.workspace_bytes > p.workspace_bytes)
    throw std::runtime_error("the workspace is too small: export this program again");
  require_aligned_units(p, kUnitsPerThread, stream);
  stream.require_aligned(4 * element_bytes(p.format), {p.weights});
  // The counters start at zero, and so does the padding of K.
  stream.fill(p.workspace, 0, plan.sums_start);
  clear_bias_gradient(p, stream);

  const int64_t squares = ceil_div(p.units, kSquare);
  stream.launch(
      {"rnn/kernels/streamed_weights.cuh", instantiation("rnn::lay_out_weights", math_of(p))},
      {squares * squares * p.gates * p.layers(), kSquareThreads}, arguments);
  const std::string pass =
      instantiation(p.backward ? "rnn::Backward" : "rnn::Forward", math_of(p), cell.type);
  const int blocks = std::min(grid_size(plan.tiles), stream.device().multiprocessors);
  stream.launch({"rnn/kernels/streamed.cuh", instantiation("rnn::streamed_recurrence", pass)},
                {blocks, kStreamedThreads, plan.shared_bytes, true}, arguments);
}

// Instances that share a workspace take turns, and the last turn may have fewer.
struct Schedule {
  int at_once;
  Plan full, last;
};

// A search takes longer than a short sequence, so its answer is kept.
const Schedule& schedule_for(const Problem& p, const Device& device, const Overrides& overrides) {
  static auto& known = *new Memo<std::tuple<Shape, int64_t, Device, Overrides>, Schedule>;
  const Shape& shape = p;
  return known.get(std::tie(shape, p.workspace_bytes, device, overrides), [&] {
    const auto plan_for = [&](int instances) {
      return choose_plan(some_instances(p, 0, instances), device, p.workspace_bytes, overrides);
    };
    const int at_once = instances_at_once(shape, device, p.workspace_bytes, overrides);
    const Plan full = plan_for(at_once);
    return Schedule{at_once, full, p.instances % at_once ? plan_for(p.instances % at_once) : full};
  });
}

}  // namespace

std::string config_for(const std::string& cell, const Problem& p, const Plan& plan,
                       const std::string& more) {
  std::string plan_text = "KernelPlan kPlan{" + enumerator("rnn::Scope", plan.scope) + ", " +
                          members<KernelPlan>(plan, 1);
  if (plan.scope == Scope::kWide) plan_text = "WidePlan kPlan{" + members(plan.wide);
  if (plan.scope == Scope::kFused) plan_text = "FusedPlan kPlan{" + members(plan.fused);
  return "struct Config {\n  using Math = " + std::string(math_of(p)) +
         ";\n  using Cell = " + cell + ";\n" +
         constants({{"int kUnits", p.units},
                    {"int kDirections", p.directions},
                    {"bool kBackward", p.backward}}) +
         more + "  static constexpr rnn::" + plan_text + "};\n};\n";
}

void pack_weights_for(const Problem& p, const Plan& plan, Stream& stream) {
  stream.require_aligned(kVectorBytes, {p.workspace});
  const int64_t vectors = plan.weight_bytes / kVectorBytes;
  const bool compact = plan.scope == Scope::kCompact;
  const char* header = compact ? "rnn/kernels/compact_gemm.cuh" : "rnn/kernels/pack_weights.cuh";
  const char* name = compact ? "rnn::pack_compact_weights" : "rnn::pack_weights";
  const int64_t threads = vectors / (compact ? 1 : kPackedVectors);
  stream.launch({header, instantiation(name, math_of(p), p.gates)},
                {ceil_div(threads, kPackingThreads), kPackingThreads},
                PackingArguments{p, plan, vectors});
}

Problem some_instances(Problem p, int first, int count) {
  const auto skip = [&]<class T>(T*& pointer, int64_t bytes_per_instance) {
    if (pointer) pointer = reinterpret_cast<T*>(uintptr_t(pointer) + first * bytes_per_instance);
  };
  const int64_t size = element_bytes(p.format), width = int64_t(p.directions) * p.units;
  const int64_t sequence = width * p.rows * p.steps * size, state = width * p.rows * sizeof(float);
  skip(p.weights, width * p.units * p.gates * size);
  skip(p.bias, width * p.biases * sizeof(float));
  skip(p.lengths, p.rows * sizeof(int32_t)), skip(p.resets, int64_t(p.rows) * p.steps);
  const int64_t outputs = p.pair_input_gates ? width / 2 * p.rows * (p.steps - 1) * size : sequence;
  const int64_t inputs = outputs * (p.pair_input_gates ? p.pair_input_gates : p.gates);
  skip(p.gates_in, p.backward ? sequence * p.gates : inputs), skip(p.gates_out, sequence * p.gates);
  skip(p.input_gradient, inputs);
  skip(p.extra_in, sequence), skip(p.extra_out, sequence);
  skip(p.h_prev, sequence), skip(p.y, outputs);
  skip(p.h_in, state), skip(p.c_in, state), skip(p.h_out, state), skip(p.c_out, state);
  skip(p.bias_gradient, state * p.biases);
  p.instances = count;
  return p;
}

Cell cell_named(std::string_view name, Format format, bool relu, bool clips) {
  const bool exact = format == Format::kFloat32;
  if (name == "lstm") return {instantiation("rnn::Lstm", exact, clips), kLstm};
  if (name == "gru") return {instantiation("rnn::Gru", exact), kGru};
  if (name == "rnn") return {instantiation("rnn::Elman", exact, relu), kElman};
  throw std::runtime_error("no cell is named " + std::string(name));
}

Cell pair_of(const Cell& cell, Format format) {
  const auto [gates, biases] = cell.counts;
  // Every bias needs a gate, since the upper layer gets both sides from the GEMM.
  const std::string type =
      gates < biases ? instantiation("rnn::GruOfFourGates", format == Format::kFloat32) : cell.type;
  return {instantiation("rnn::Pair", type, gates), {biases, biases}};
}

void run_persistent(const Cell& cell, const Problem& p, const Plan& plan, Stream& stream,
                    const std::function<void(Grid&)>& before) {
  require_aligned_units(p, plan.units_per_thread, stream);
  const bool compact = plan.scope == Scope::kCompact;
  const std::string direction = compact ? constants({{"bool kReverse", p.reverse}}) : "";
  const Kernel kernel{
      compact ? "rnn/kernels/compact.cuh" : "rnn/kernels/persistent.cuh",
      compact ? "rnn::compact_recurrence<Config>" : "rnn::persistent_recurrence<Config>",
      config_for(cell.type, p, plan, options_of(p) + direction)};
  pack_weights_for(p, plan, stream);
  in_waves(p, plan, stream, [&](Grid grid, const PersistentArguments& arguments) {
    if (before) before(grid);
    stream.launch(kernel, grid, arguments);
  });
}

void run_plan(const Cell& cell, const Problem& p, const Plan& plan, Stream& stream) {
  switch (plan.scope) {
    case Scope::kStreamed:
      return run_streamed(cell, p, stream);
    case Scope::kWide:
      return run_wide(cell, p, plan, stream);
    case Scope::kFused:
      return run_fused(cell, p, plan, stream);
    default:
      return run_persistent(cell, p, plan, stream);
  }
}

const Plan* only_plan(const Problem& p, const Device& device, const Overrides& overrides) {
  const Schedule& schedule = schedule_for(p, device, overrides);
  return schedule.at_once == p.instances ? &schedule.full : nullptr;
}

void run_layers(const Cell& cell, const Problem& p, const Overrides& overrides, Stream& stream) {
  if (p.instances == 0 || p.rows == 0) return;
  const auto& [at_once, full, last] = schedule_for(p, stream.device(), overrides);
  for (int first = 0; first < p.instances; first += at_once) {
    const int count = std::min(at_once, p.instances - first);
    run_plan(cell, some_instances(p, first, count), count == at_once ? full : last, stream);
  }
}

}  // namespace seqops::rnn

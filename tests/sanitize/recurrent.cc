#include <set>
#include <tuple>

#include "parts.h"
#include "rnn/input_gemm.h"
#include "rnn/weight_gradient.h"

namespace seqops::rnn {
namespace {

constexpr const char* kCells[] = {"lstm", "gru", "rnn"};

struct Layer {
  std::string cell;
  Format format;
  bool backward;
  int rows, directions, units;
  bool is_pair = false;  // of layers with half the units each
  int inputs = 0;        // for the fused kernel's forward pass, or for the weights' gradients

  Cell single() const { return cell_named(cell, format, false, true); }
  Cell whole() const { return is_pair ? pair_of(single(), format) : single(); }
  Shape shape() const {
    const auto [gates, biases] = whole().counts;
    return {gates,
            biases,
            format,
            backward,
            1,
            rows,
            directions,
            units,
            !is_pair,
            !backward && inputs,
            backward ? 0 : inputs};
  }
};

Problem problem_of(const Layer& layer, int steps, int64_t workspace_bytes, Buffers& buffers) {
  const bool lstm = layer.cell == "lstm", gru = layer.cell == "gru";
  Problem p{layer.shape(), steps, 1.f};
  const int64_t states = p.rows * p.directions * p.units;
  const auto sequence = [&](int count) {
    return buffers.elements(p.format, states * p.steps * count);
  };
  const auto state = [&](int count) { return buffers.zeros<float>(states * count); };
  p.weights = buffers.elements(p.format, p.layers() * p.units * p.units * p.gates);
  p.bias = buffers.zeros<float>(p.layers() * p.biases * p.units);
  p.lengths = buffers.wild_lengths(p.rows, p.steps);
  p.resets = buffers.repeated<uint8_t>(p.rows * p.steps, {0, 0, 1, 0, 0});
  p.gates_in = p.gates_out = sequence(p.gates);
  p.extra_in = p.extra_out = sequence(lstm || gru);
  p.h_prev = sequence(!p.backward || gru || layer.inputs), p.y = sequence(1);
  p.h_in = state(1), p.h_out = state(1), p.c_in = state(lstm), p.c_out = state(lstm);
  p.bias_gradient = state(p.backward * p.biases);
  p.workspace = buffers.zeros<char>(workspace_bytes), p.workspace_bytes = workspace_bytes;
  p.x = buffers.elements(p.format, p.rows * p.steps * p.inputs);
  p.input_weights = buffers.elements(p.format, p.layers() * p.inputs * p.units * p.gates);
  if (layer.is_pair) {
    const auto of_one_layer = [&](int count) {
      return buffers.elements(p.format, states / 2 * (p.steps - 1) * count);
    };
    p.pair_input_gates = layer.single().counts.gates;
    p.resets = nullptr, p.y = of_one_layer(1);
    if (p.backward) p.input_gradient = of_one_layer(p.pair_input_gates);
    if (!p.backward) p.gates_in = of_one_layer(p.pair_input_gates);
  }
  return p;
}

void run(const Layer& layer, const Plan& plan, Stream& stream) {
  Buffers buffers;
  run_plan(layer.whole(), problem_of(layer, 5, plan.workspace_bytes, buffers), plan, stream);
}

using Kinds = std::set<std::pair<Scope, int>>;

// Runs the smallest plan for each value of `kind(plan)` that is not yet `covered`.
template <class Kind>
void run_new_plans(const Layer& layer, Kinds& covered, Stream& stream, Kind kind) {
  std::vector<Plan> plans = persistent_plans(layer.shape(), stream.device(), int64_t(1) << 30, {});
  std::ranges::stable_sort(plans, {},
                           [](const Plan& plan) { return plan.blocks * plan.groups_per_layer; });
  for (const Plan& plan : plans) {
    if (stream.device().target.for_racecheck && plan.tiles > 1) continue;  // see false_alarm.cc
    if (covered.emplace(plan.scope, kind(plan)).second) run(layer, plan, stream);
  }
}

void persistent_cells(Format format, bool backward, Stream& stream) {
  // A block's tiles work alike for all cells, so each format tries them with one.
  const char* tiled = kCells[int(format) % 3];
  for (const char* cell : kCells) {
    Kinds covered;
    run_new_plans({cell, format, backward, 11, 2, 56}, covered, stream,
                  [](const Plan& plan) { return plan.units_per_thread; });
    // So few units that a block has room for many tiles.
    if (cell == tiled) {
      run_new_plans({cell, format, backward, 23, 1, 16}, covered, stream,
                    [](const Plan& plan) { return -plan.units_per_thread - 8 * (plan.tiles > 2); });
    }
    // Fewer units than a block owns.
    for (const int units : {1, 2, 4}) {
      run_new_plans({cell, format, backward, 11, 2, units}, covered, stream,
                    [&](const Plan& plan) { return 8 * units + plan.units_per_thread; });
    }
  }
}

}  // namespace

void forward_cells(Format format, Stream& stream) { persistent_cells(format, false, stream); }
void backward_cells(Format format, Stream& stream) { persistent_cells(format, true, stream); }

void persistent_gemms(Format format, Stream& stream) {
  for (const bool backward : {false, true}) {
    Kinds covered;
    for (int units = 24; units < 1024; units += 32) {
      for (const char* cell : kCells) {
        run_new_plans({cell, format, backward, 2, 1, units}, covered, stream, [](const Plan& plan) {
          return 4 * plan.stack + (plan.shared_slots() ? 0 : std::min(plan.passes, 2));
        });
      }
    }
  }
}

void compact_layers(Format format, Stream& stream) {
  // With one multiprocessor, a block takes several tiles.
  Device small = stream.device();
  small.multiprocessors = 1;
  for (const bool backward : {false, true}) {
    for (const auto& [cell, units] : {std::pair{"lstm", 40}, {"gru", 24}, {"rnn", 4}}) {
      const Layer layer{cell, format, backward, 11, 2, units};
      Kinds covered;
      for (const Plan& plan : compact_plans(layer.shape(), small, int64_t(1) << 30, {})) {
        if (plan.rows > 2 && covered.emplace(plan.scope, plan.units_per_thread).second)
          run(layer, plan, stream);
      }
    }
  }
}

void pairs(Format format, Stream& stream) {
  for (const bool backward : {false, true}) {
    for (const auto& [cell, scope] :
         {std::pair{"lstm", "compact"}, {"gru", "block"}, {"rnn", "grid"}}) {
      const Layer layer{cell, format, backward, 11, 1, 48, true};
      run(layer, choose_plan(layer.shape(), stream.device(), int64_t(1) << 30, {scope, 1}), stream);
    }
  }
}

void streamed_layers(Format format, Stream& stream) {
  // With three multiprocessors, a block serves several tiles.
  Device small = stream.device();
  small.multiprocessors = 3;
  for (const bool backward : {false, true}) {
    for (const auto& [cell, rows, units, device] : {std::tuple{"lstm", 11, 136, stream.device()},
                                                    {"gru", 131, 40, small},
                                                    {"rnn", 3, 72, small}}) {
      const Layer layer{cell, format, backward, rows, 2, units};
      Plan plan{{Scope::kStreamed}};
      plan.workspace_bytes = streamed_plan(layer.shape(), device).workspace_bytes;
      Stream limited(device, nullptr);
      run(layer, plan, limited);
    }
  }
}

void wide_layers(Format format, Stream& stream) {
  // With little shared memory, a small layer streams its weights, and so can multicast them.
  Device small = stream.device();
  small.shared_bytes = 40 * 1024;
  for (const bool backward : {false, true}) {
    Kinds covered;
    for (const auto& [cell, rows, units, device] : {std::tuple{"lstm", 11, 136, stream.device()},
                                                    {"gru", 131, 200, stream.device()},
                                                    {"rnn", 3, 2056, stream.device()},
                                                    {"lstm", 13, 264, small}}) {
      const Layer layer{cell, format, backward, rows, 1, units};
      std::vector<Plan> plans = wide_plans(layer.shape(), device, int64_t(1) << 30, {});
      std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.wide.blocks(); });
      for (const Plan& plan : plans) {
        const WidePlan& wide = plan.wide;
        const int basic = (wide.turns * wide.gemm_groups > 1) + 2 * (wide.streamed_stages() > 0);
        const int kind = (wide.splits > 1) + 2 * (wide.sharers > 1       ? 4
                                                  : wide.sums_copies > 1 ? 5
                                                                         : basic);
        if (covered.emplace(plan.scope, kind).second) run(layer, plan, stream);
      }
    }
  }
}

void fused_layers(Format format, Stream& stream) {
  // With two multiprocessors, a block takes several tiles.
  Device small = stream.device();
  small.multiprocessors = 2, small.clusters.fill(2), small.clusters[1] = 0;
  for (const bool backward : {false, true}) {
    Kinds covered;
    for (const auto& [cell, units] : {std::pair{"lstm", 40}, {"gru", 72}, {"lstm", 136}}) {
      const Layer layer{cell, format, backward, 43, 2, units, false, 24};
      for (const Plan& plan : fused_plans(layer.shape(), small, int64_t(1) << 30, {})) {
        const int kind = plan.fused.groups + 4 * plan.blocks;
        if (plan.fused.rows > 8 && covered.emplace(plan.scope, kind).second)
          run(layer, plan, stream);
      }
    }
  }
}

void input_gemms(Format format, Stream& stream) {
  if (!stream.device().architecture().has_wgmma() || element_bytes(format) != 2) return;
  for (const auto& [cell, scope, rows, directions, units] :
       {std::tuple{"lstm", "block", 5, 2, 72}, {"gru", "cluster", 3, 1, 136}}) {
    // With few multiprocessors, a block takes several jobs.
    Device small = stream.device();
    small.multiprocessors = 20, small.clusters.fill(1);
    Stream limited(small, nullptr);
    const Layer layer{cell, format, false, rows, directions, units};
    constexpr int kSteps = 37, kInputs = 264;
    Buffers buffers;
    Problem p =
        problem_of(layer, kSteps, kCounterBytes + full_workspace_bytes(layer.shape()), buffers);
    if (directions > 1) p.lengths = nullptr;
    const InputFactors factors{buffers.elements(format, rows * kSteps * kInputs),
                               buffers.elements(format, kInputs * directions * units * p.gates),
                               p.gates_out, kInputs};
    run_with_input_gemm(layer.whole(), p, factors, {scope, 1}, limited);
  }
}

static WeightGradients results_for(const GradientShape& shape, int positions, Format format,
                                   Buffers& buffers) {
  const int64_t bytes = gradient_workspace_bytes(shape, positions);
  const auto result = [&](int rows) {
    return buffers.elements(format, rows * shape.units * shape.gates);
  };
  return {false, result(shape.inputs), result(shape.units), buffers.zeros<char>(bytes), bytes};
}

// Without a backward pass, on time-major data. Each tile has two splits.
static void queued_gradients(Format format, const Device& device) {
  constexpr int kRows = 7, kSteps = 750, kUnits = 648, kGates = 4;
  Buffers buffers;
  Stream stream(device, nullptr);
  const GradientShape shape{1, 1, 0, kUnits, kGates, false, true};
  const GradientFactors factors{
      .shape = shape,
      .h_prev = buffers.elements(format, kRows * kSteps * kUnits),
      .d_gates = buffers.elements(format, kRows * kSteps * kUnits * kGates),
      .time_major = true};
  launch_beside({nullptr, 0, [](const Progress&) {}},
                {{kGates, kGates, format, true, 1, kRows, 1, kUnits}, kSteps}, factors,
                results_for(shape, kRows * kSteps, format, buffers), stream);
}

void weight_gradients(Format format, Stream& stream) {
  if (!stream.device().architecture().has_wgmma() || element_bytes(format) != 2) return;
  // With one multiprocessor, a block goes round its ring.
  Device small = stream.device();
  small.multiprocessors = 1;
  for (const auto& [cell, scope, rows, steps, units] : {std::tuple{"gru", "block", 101, 5, 40},
                                                        {"lstm", "cluster", 8, 900, 384},
                                                        {"gru", "fused", 96, 150, 256}}) {
    // The long ones announce their progress in global memory, which racecheck does not see.
    if (steps > 5 && small.target.for_racecheck) continue;
    Stream limited(steps > 5 ? stream.device() : small, nullptr);
    const Layer layer{cell, format, true, rows, 1, units, false, units};
    Buffers buffers;
    Problem p = problem_of(layer, steps, full_workspace_bytes(layer.shape()), buffers);
    const bool gru = p.biases > p.gates;
    if (!gru) p.extra_out = nullptr;
    if (steps > 5) p.lengths = nullptr;
    const WeightGradients wanted =
        results_for({1, 1, units, units, p.gates, gru}, rows * steps, format, buffers);
    run_with_weight_gradients(layer.whole(), p, buffers.elements(format, rows * steps * units),
                              units, wanted, {scope, 1}, limited);
  }
  queued_gradients(format, small);
}

}  // namespace seqops::rnn

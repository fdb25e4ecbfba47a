#include <fstream>

#include "parts.h"
#include "scan/launchers.h"

namespace seqops::scan {
namespace {

// One pass, as generate.py prints it.
struct Generated {
  struct Sequence {
    int element_bytes, lanes, per_unit;
  };
  int format, backward, gates, states, constants, loaded;
  CellNeeds needs;
  std::vector<Sequence> sequences;
  std::string source;
};

std::istream& operator>>(std::istream& in, Generated& g) {
  int stored = 0;
  in >> g.format >> g.backward >> g.gates >> g.needs.products >> g.needs.totals >> g.needs.loads >>
      g.needs.registers >> g.states >> g.constants >> g.loaded >> stored;
  g.sequences.resize(g.loaded + stored);
  for (auto& s : g.sequences) in >> s.element_bytes >> s.lanes >> s.per_unit;
  return std::getline(in, g.source, '\0');
}

void run(const Generated& g, int units, int steps, int chunks, const rnn::Overrides& overrides,
         Stream& stream) {
  constexpr int kRows = 5, kHeads = 2;
  Buffers buffers;
  const auto state = [&](int count) {
    return buffers.zeros<float>(kRows * kHeads * count * units);
  };
  Problem p{g.source, g.needs};
  p.layers = {{g.gates, g.gates, Format(g.format), bool(g.backward), 1, kRows, kHeads, units},
              steps};
  p.layers.weights = buffers.elements(p.layers.format, kHeads * units * units * g.gates);
  p.layers.workspace_bytes = rnn::full_workspace_bytes(p.layers);
  p.layers.workspace = buffers.zeros<char>(p.layers.workspace_bytes);
  p.arrays = {steps,
              chunks,
              bool(g.backward),
              kRows,
              0,
              state(g.constants),
              state(chunks * g.states),
              state(chunks * g.states)};
  p.loaded_arrays = g.loaded;
  for (const auto [bytes, lanes, per_unit] : g.sequences) {
    p.arrays.sequences[p.element_bytes.size()] =
        buffers.zeros<char>(steps * kRows * kHeads * lanes * (per_unit ? units : 1) * bytes);
    p.element_bytes.push_back(per_unit * bytes);
  }
  run_cell(p, overrides, stream);
}

}  // namespace

void generated_cells(Format format, Stream& stream) {
  std::ifstream file("build/programs/cells");
  if (!file) throw std::runtime_error("build/programs/cells is missing: run `make sanitize`");
  const int tiles = stream.device().target.for_racecheck ? 1 : 2;  // see false_alarm.cc
  for (Generated g{}; file >> g;) {
    if (Format(g.format) != format) continue;
    if (g.needs.products + g.needs.totals == 0) {
      run(g, 7, 37, 1, {}, stream);
      run(g, 12, 37, 3, {.units_per_thread = 4}, stream);
    } else {
      // For racecheck, a tile must be a single warp.
      run(g, tiles == 1 ? 13 : 45, 3, 1, {"block", tiles}, stream);
      run(g, 44, 3, 1, {"cluster", tiles}, stream);
      run(g, 27, 3, 1, {"grid", tiles}, stream);
      if (g.needs.totals) continue;
      run(g, 13, 5, 1, {"compact"}, stream);
      run(g, 44, 5, 1, {.scope = "compact", .units_per_thread = 2}, stream);
      if (g.needs.products == 1 && stream.device().architecture().has_wgmma())
        run(g, 72, 3, 1, {"wide"}, stream);
    }
  }
}

}  // namespace seqops::scan

// Runs the generated `Cell` that comes before this file on a CPU, one head of one row at a time.
// Sequences are [rows][T][heads][lanes][H], and all arrays hold floats.
#pragma once

namespace seqops::scan {

struct Row {
  int units, backward;
  const float* matrix;  // [H][gates * H]
  float** loads;
  float** stores;
  Registers<Cell>* of;

  float& at(float** arrays, Column c, int position, int unit) const {
    const int lane = position * c.lanes + c.lane;
    return arrays[c.array][c.per_unit ? lane * units + unit : lane];
  }

  void exchange(int totals) const {
    for (int u = 0; u < units; ++u) {
      double sums[Registers<Cell>::kExchanged] = {};
      for (int v = 0; v < units; ++v) {
        for (int i = 0; i < totals; ++i) sums[i] += of[v].sent[i];
        for (int g = 0; !totals && g < Cell::kGates; ++g) {
          if (backward) sums[0] += of[v].sent[g] * matrix[(u * Cell::kGates + g) * units + v];
          if (!backward) sums[g] += of[v].sent[0] * matrix[(v * Cell::kGates + g) * units + u];
        }
      }
      for (int i = 0; i < Registers<Cell>::kExchanged; ++i) of[u].received[i] = sums[i];
    }
  }

  template <int kPhase = kPrepare>
  void step(int position) const {
    for (int u = 0; u < units; ++u) {
      for (int i = 0; kPhase == kPrepare && i < Cell::kLoads; ++i)
        of[u].loaded[i] = at(loads, Cell::load(i), position, u);
      Cell::run<kPhase>(of[u]);
      for (int i = 0; i < Cell::kStores; ++i) {
        if (Cell::store(i).phase == kPhase)
          at(stores, Cell::store(i), position, u) = of[u].stored[i];
      }
    }
    if constexpr (kPhase < Cell::kExchanges) {
      if (kPhase >= 0) exchange(Cell::exchange(kPhase).totals);
      step<kPhase + 1>(position);
    }
  }
};

// `state` goes from each chunk's first to its last.
extern "C" void run(int rows, int steps, int heads, int chunks, int units, int backward,
                    int reverse, const float* matrices, const float* constants, float* state,
                    float** loads, float** stores) {
  Registers<Cell>* of = new Registers<Cell>[units];
  for (int part = 0; part < rows * heads * chunks; ++part, state += Cell::kStates * units) {
    const int place = part / chunks, chunk = part % chunks, head = place % heads;
    const Row row{units, backward, matrices + head * units * Cell::kGates * units,
                  loads, stores,   of};
    for (int i = 0; i < Cell::kConstants * units; ++i)
      of[i % units].constants[i / units] = constants[place * Cell::kConstants * units + i];
    for (int i = 0; i < Cell::kStates * units; ++i) of[i % units].state[i / units] = state[i];
    for (int k = chunk * steps / chunks; k < (chunk + 1) * steps / chunks; ++k)
      row.step((place / heads * steps + (reverse ? steps - 1 - k : k)) * heads + head);
    for (int i = 0; i < Cell::kStates * units; ++i) state[i] = of[i % units].state[i / units];
  }
  delete[] of;
}

}  // namespace seqops::scan

// What jax_seqops/_scan/emit.py generates for one pass, and what that code may use. Exported
// programs hold such code, so nothing here or in functions.cuh may change its meaning.
//
// A `Cell` is a step of one unit. Its exchanges with the row's other units cut it into phases:
//
//   run<kPrepare>   reads only `loaded` and `constants`, and so can run a step ahead
//   run<0>          also reads `state`, and writes `sent` for exchange 0
//   run<k>          also reads `received` from exchange k - 1; the last phase writes `state`
//
// `prepared` and `kept` carry values from one phase to later ones. Any phase from 0 on may write
// some of `stored`. `load(i)`, `store(i)` and `exchange(k)` describe each, and constants give the
// arrays' sizes.
#pragma once

#include "scan/kernels/functions.cuh"

namespace seqops::scan {

constexpr int kPrepare = -1;

enum class Type { kBfloat16, kFloat16, kFloat32 };

// One lane of a sequence [T][rows][heads][lanes][H]. Unless it is `per_unit`, 1 stands for H.
struct Column {
  Type type;
  int array, lane, lanes;
  bool per_unit;
  int phase;  // in which a stored value is known
};

// Sums `totals` values, up to four, over the units. Without any it is a product: forward a unit
// sends one value and receives one for each gate of all the matrices, and backward the reverse.
struct Exchange {
  int totals;
};

template <class Cell>
struct Registers {
  template <int kCount>
  using Floats = float[kCount ? kCount : 1];
  static constexpr int kExchanged = Cell::kGates > 4 ? Cell::kGates : 4;

  Floats<Cell::kConstants> constants;
  Floats<Cell::kStates> state;
  Floats<Cell::kLoads> loaded;
  Floats<Cell::kPrepared> prepared;
  Floats<Cell::kKept> kept;
  Floats<kExchanged> sent, received;
  Floats<Cell::kStores> stored;
};

}  // namespace seqops::scan

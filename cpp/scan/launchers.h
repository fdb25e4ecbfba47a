// Launches the kernels for a generated cell.
#pragma once

#include "host/stream.h"
#include "rnn/weight_gradient.h"
#include "scan/kernels/arguments.h"
#include "scan/planner.h"

namespace seqops::scan {

struct Problem {
  std::string_view source;  // of the struct that kernels/cell.cuh describes
  CellNeeds needs;
  rnn::Problem layers;  // the shape, the matrices and the workspace; a head is a direction there
  Arrays arrays;
  int loaded_arrays;
  std::vector<int> element_bytes;  // of each sequence, or 0 if it has one element for a whole row
};

void run_cell(const Problem& problem, const rnn::Overrides& overrides, Stream& stream);

struct MatrixGradient {
  int gates;
  int operand, d_product;  // its factors, among the sequences
  rnn::WeightGradients wanted;
};

// For a backward pass with a product.
void run_with_matrix_gradient(const Problem& problem, const MatrixGradient& gradient,
                              const rnn::Overrides& overrides, Stream& stream);

}  // namespace seqops::scan

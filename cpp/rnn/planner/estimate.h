// How long a plan takes, in cycles. Only the order of the estimates matters.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

// In cycles, or as factors. `make planner` fits them to the times of thousands of plans, and writes
// the new values here. Arrays go by pass (forward, backward), and then by scope.
struct Costs {
  // The GEMM warps
  float mma = 5.34, lone_warp = 0.614, exact_mma = 9.24;
  float shared_piece = 31.9, operand_load = 1.73, emitted_piece = 8.51, sums_kilobyte = 8.86;
  float turn[2][3] = {{97.3, 96.1, 273}, {123, 189, 174}}, turn_with_fetch = 134;
  float turn_kilobyte[2][3] = {{28.2, 14.5, 0.083}, {61.6, 41.7, 52.9}};
  float other_tile[2] = {14.7, 1.54};  // how long a tile waits for each of the others
  float chain[2] = {7.28, 5.20}, stack[2][4] = {{1.30, 1.13, 1.13, 1.20}, {1.27, 1.09, 1.08, 1.21}};
  float late_target = 23.8, sharing[2] = {1.06, 1.08};

  // The cells. `own_kilobyte` goes by pass, then by whether a thread's gates take several accesses;
  // `units_per_thread` by pass, then by their size (2 to 16 bytes).
  float source[2] = {2.63, 3.69}, urgent_gate[2] = {7.98, 0.060}, send = 11.8, exact_cell = 1.83;
  float idle_cell[2] = {353, 9.72}, idle_gate[2] = {0.360, 31.9}, shared_scheduler = 0.206;
  float own_kilobyte[2][2] = {{1.83, 13.7}, {6.96, 54.5}};
  float units_per_thread[2][4] = {{30.1, 13.1, 1.77, 21.3}, {255, 239, 187, 355}};

  // The exchange. `narrow` goes by pass, then by runs of 16 or 32 bytes. `packet` is for h, for
  // sums in registers, and for staged sums.
  float latency[2][3] = {{4.09, 203, 612}, {4.56, 210, 1336}};
  float kilobyte[2][3] = {{1.81, 40.2, 0.078}, {3.83, 23.7, 0.146}}, message = 2.66,
        narrow[2][2] = {{1.89, 1.19}, {1.67, 0.700}};
  float packet[3] = {59.0, 55.2, 60.6}, busy_kilobyte = 1.05;
  float block[3] = {0.690, 0.802, 9.39}, warp[2] = {4.18, 0.218};
  float mailbox_kilobyte[2] = {0.060, 0.760}, global_kilobyte = 0.712;

  // Before the first step
  float launch[3] = {13013, 13992, 14213}, wave[3] = {294, 3141, 10790};
  float held_piece = 17.3, packed_kilobyte = 2.53;

  // The streamed kernel. `stage` goes by whether GEMMs are exact, then by the halves of a tile.
  float stage[2][2] = {{500, 500}, {2194, 3189}}, streamed_gate[2] = {606, 3208};
  float streamed_step[2] = {497, 9063}, streamed_kilobyte = 0.473, streamed_launch = 579;
};

// Plans are chosen for a sequence of this length, whatever the real one. Then a new length needs no
// new kernel.
constexpr int kPlannedSteps = 128;

float estimate_cycles(const Plan& plan, const Shape& shape, int steps, const Costs& cost = {});
float estimate_streamed_cycles(const Shape& shape, const Device& device, int steps,
                               const Costs& cost = {});

}  // namespace seqops::rnn

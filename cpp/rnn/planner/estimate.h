// How long a plan takes, in cycles. Only the order of the estimates matters.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

// In cycles, or as factors. `make planner` fits them to the times of thousands of plans, and writes
// the new values here. Arrays go by pass (forward, backward), and then by scope.
struct Costs {
  // The GEMM warps
  float mma = 5.53, lone_warp = 0.605, exact_mma = 8.46;
  float shared_piece = 27.1, operand_load = 1.66, emitted_piece = 8.80, sums_kilobyte = 6.87;
  float turn[2][3] = {{98.6, 96.7, 258}, {112, 185, 144}}, turn_with_fetch = 147;
  float turn_kilobyte[2][3] = {{21.9, 10.4, 0.076}, {61.7, 25.1, 41.9}};
  float other_tile[2] = {16.2, 1.61};  // how long a tile waits for each of the others
  float chain[2] = {6.26, 5.73}, stack[2][4] = {{1.34, 1.18, 1.18, 1.25}, {1.38, 1.19, 1.21, 1.31}};
  float upper_piece[2] = {5.53, 19.1};  // for a tile of more than four rows
  float late_target = 24.6, sharing[2] = {1.06, 1.05};

  // The cells. `own_kilobyte` goes by pass, then by whether a thread's gates take several accesses;
  // `units_per_thread` by pass, then by their size (2 to 16 bytes).
  float source[2] = {2.16, 2.57}, urgent_gate[2] = {6.48, 0.057}, send = 11.8, exact_cell = 2.08;
  float four_units[2] = {1.05, 1.09};  // a whole step, with that many units to a thread
  float idle_cell[2] = {367, 296}, idle_gate[2] = {0.375, 16.9}, shared_scheduler = 0.174;
  float own_kilobyte[2][2] = {{2.14, 11.3}, {18.1, 52.3}};
  float units_per_thread[2][4] = {{29.5, 17.4, 1.82, 6.69}, {81.2, 83.9, 47.4, 37.7}};

  // The exchange. `narrow` goes by pass, then by runs of 16 or 32 bytes. `packet` is for h, for
  // sums in registers, and for staged sums.
  float latency[2][3] = {{3.19, 202, 630}, {2.46, 338, 1486}};
  float kilobyte[2][3] = {{1.76, 37.1, 0.066}, {2.93, 13.1, 0.155}}, message = 3.28,
        narrow[2][2] = {{1.75, 1.18}, {2.25, 0.521}};
  float packet[3] = {56.4, 43.3, 39.5}, busy_kilobyte = 1.13;
  float block[3] = {0.587, 1.10, 9.74}, warp[2] = {5.00, 0.138};
  float mailbox_kilobyte[2] = {0.056, 0.721}, global_kilobyte = 0.702;

  // Before the first step
  float launch[3] = {11616, 12671, 9915}, wave[3] = {185, 3317, 11249};
  float held_piece = 22.7, packed_kilobyte = 2.57;

  // The streamed kernel. `stage` goes by whether GEMMs are exact, then by the halves of a tile.
  float stage[2][2] = {{482, 481}, {2132, 3182}}, streamed_gate[2] = {660, 3693};
  float streamed_step[2] = {415, 9098}, streamed_kilobyte = 0.470, streamed_launch = 499;
};

// Plans are chosen for a sequence of this length, whatever the real one. Then a new length needs no
// new kernel.
constexpr int kPlannedSteps = 128;

float estimate_cycles(const Plan& plan, const Shape& shape, int steps, const Costs& cost = {});
float estimate_streamed_cycles(const Shape& shape, const Device& device, int steps,
                               const Costs& cost = {});

}  // namespace seqops::rnn

// How long a plan takes, in cycles. Only the order of the estimates matters.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

// In cycles, or as factors. `make planner` fits them to the times of thousands of plans, and writes
// the new values here. Arrays go by pass (forward, backward), and then by scope.
struct Costs {
  // The GEMM warps
  float mma = 8.78, lone_warp = 0.734, exact_mma = 6.49;
  float shared_piece = 46.0, operand_load = 1.32, emitted_piece = 10.5, sums_kilobyte = 5.12;
  float turn[2][3] = {{91.5, 119, 245}, {162, 203, 288}}, turn_with_fetch = 71.5;
  float turn_kilobyte[2][3] = {{162, 19.5, 0.092}, {51.6, 45.5, 34.5}};
  float other_tile[2] = {31.3, 1.63};  // how long a tile waits for each of the others
  float chain[2] = {3.00, 3.00},
        stack[2][4] = {{1.00, 0.930, 0.930, 0.930}, {1.00, 0.850, 0.850, 0.850}};
  float late_target = 20.0, sharing[2] = {1.10, 1.10};

  // The cells. `own_kilobyte` goes by pass, then by whether a thread's gates take several accesses;
  // `units_per_thread` by pass, then by their size (2 to 16 bytes).
  float source[2] = {7.63, 3.56}, urgent_gate[2] = {17.7, 0.060}, send = 19.7, exact_cell = 1.82;
  float idle_cell[2] = {303, 3.08}, idle_gate[2] = {0.383, 61.4}, shared_scheduler = 0.365;
  float own_kilobyte[2][2] = {{2.66, 26.0}, {1.10, 32.0}};
  float units_per_thread[2][4] = {{97.2, 43.6, 1.81, 96.9}, {117, 121, 114, 294}};

  // The exchange. `narrow` goes by pass, then by runs of 16 or 32 bytes. `packet` is for h, for
  // sums in registers, and for staged sums.
  float latency[2][3] = {{7.59, 181, 569}, {329, 380, 1534}};
  float kilobyte[2][3] = {{1.95, 24.7, 0.094}, {23.7, 40.1, 0.130}}, message = 3.19,
        narrow[2][2] = {{2.00, 1.19}, {1.20, 1.13}};
  float packet[3] = {110, 148, 160}, busy_kilobyte = 1.18;
  float block[3] = {0.887, 1.53, 6.41}, warp[2] = {13.5, 3.16};
  float mailbox_kilobyte[2] = {0.066, 0.724}, global_kilobyte = 0.553;

  // Before the first step
  float launch[3] = {10938, 10125, 7113}, wave[3] = {1913, 3245, 12718};
  float held_piece = 11.3, packed_kilobyte = 2.65;

  // The streamed kernel. `stage` goes by whether GEMMs are exact, then by the halves of a tile.
  float stage[2][2] = {{365, 470}, {2109, 3313}}, streamed_gate[2] = {647, 3311};
  float streamed_step[2] = {2390, 9487}, streamed_kilobyte = 0.287, streamed_launch = 698;
};

// Plans are chosen for a sequence of this length, whatever the real one. Then a new length needs no
// new kernel.
constexpr int kPlannedSteps = 128;

float estimate_cycles(const Plan& plan, const Shape& shape, int steps, const Costs& cost = {});
float estimate_streamed_cycles(const Shape& shape, const Device& device, int steps,
                               const Costs& cost = {});

}  // namespace seqops::rnn

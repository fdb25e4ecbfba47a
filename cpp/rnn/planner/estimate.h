// How long a plan takes, in cycles. Only the order of the estimates matters.
#pragma once

#include "rnn/planner/plan.h"

namespace seqops::rnn {

// In cycles, or as factors. `make planner` fits them to the times of thousands of plans, and writes
// the new values here. Arrays go by pass (forward, backward), and then by scope.
struct Costs {
  // The GEMM warps
  float mma = 6.64, lone_warp = 0.664, exact_mma = 7.51;
  float shared_piece = 28.6, operand_load = 1.68, emitted_piece = 5.30, sums_kilobyte = 9.73;
  float turn[2][3] = {{95.5, 102, 248}, {107, 182, 123}}, turn_with_fetch = 159;
  float turn_kilobyte[2][3] = {{93.9, 15.0, 0.070}, {51.8, 29.3, 44.3}};
  float other_tile[2] = {34.0, 1.51};  // how long a tile waits for each of the others
  float chain[2] = {4.80, 6.14}, stack[2][4] = {{1.31, 1.15, 1.13, 1.18}, {1.32, 1.11, 1.15, 1.25}};
  float upper_piece[2] = {5.33, 14.6};  // for a tile of more than four rows
  float late_target = 24.3, sharing[2] = {1.06, 1.03};

  // The cells. `own_kilobyte` goes by pass, then by whether a thread's gates take several accesses;
  // `units_per_thread` by pass, then by their size (2 to 16 bytes).
  float source[2] = {2.95, 3.13}, urgent_gate[2] = {8.54, 0.052}, send = 12.6, exact_cell = 1.43;
  float four_units[2] = {1.05, 1.08};  // a whole step, with that many units to a thread
  float idle_cell[2] = {350, 199}, idle_gate[2] = {0.387, 33.3}, shared_scheduler = 0.223;
  float own_kilobyte[2][2] = {{9.61, 15.0}, {25.8, 59.4}};
  float units_per_thread[2][4] = {{39.1, 19.6, 1.63, 5.26}, {105, 77.0, 16.2, 14.4}};

  // The exchange. `narrow` goes by pass, then by runs of 16 or 32 bytes. `packet` is for h, for
  // sums in registers, and for staged sums.
  float latency[2][3] = {{2.48, 188, 641}, {1.98, 220, 1419}};
  float kilobyte[2][3] = {{1.90, 29.4, 0.061}, {2.38, 27.2, 0.166}}, message = 4.03,
        narrow[2][2] = {{2.05, 1.28}, {1.79, 0.790}};
  float packet[3] = {52.8, 67.8, 56.9}, busy_kilobyte = 1.03;
  float block[3] = {0.529, 0.872, 6.12}, warp[2] = {6.03, 0.135};
  float mailbox_kilobyte[2] = {0.054, 0.563}, global_kilobyte = 0.512;
  // The share of that traffic which lengthens a round trip, by pass, then for one tile or several.
  float exposed_memory[2][2] = {{0.133, 0.030}, {0.283, 0.047}};

  // Before the first step
  float launch[3] = {12624, 13065, 13183}, wave[3] = {169, 2835, 11283};
  float held_piece = 21.3, packed_kilobyte = 2.42;

  // The streamed kernel. `stage` goes by whether GEMMs are exact, then by the halves of a tile.
  float stage[2][2] = {{394, 443}, {2156, 3226}}, streamed_gate[2] = {953, 4541};
  float streamed_step[2] = {433, 9568}, streamed_kilobyte = 0.159, streamed_launch = 461;
  float streamed_dram_kilobyte[2] = {0.200, 0.500};

  // The wide kernel: a stage, a tile's way from the GEMM to the cells, its cells, and the exchange.
  // `visit` goes by pass, and `sent_kilobyte` by whether it stays in the block. `sharing` is the
  // cells' share that holds up the GEMM, by whether two warpgroups have one copy of the sums.
  struct Wide {
    float column = 1.63, least_stage = 134, stage_column = 0.017, kilobyte = 14.6,
          sharer_latency = 161, ring_latency = 742, dram_latency = 910;
    float streamed_stage = 147, dram_kilobyte = 0.219, sent_kilobyte[2] = {69.8, 1.46}, turn = 36.4;
    float visit[2] = {237, 642}, visit_gate[2] = {192, 167}, crowded[2] = {1.21, 1.20};
    float urgent[2] = {1.29, 1.47}, sharing[2] = {0.692, 0.850}, partial_sectors[2] = {1.20, 1.03};
    float exchange = 1479, split_exchange = 121, late_exchange = 1372;
    float global_kilobyte = 0.720, l2_kilobyte = 0.020;
    // `crowded_l2_kilobyte` is added where the weights miss L2. `state_kilobyte` is for states that
    // are not held in registers.
    float exposed_dram_kilobyte = 0.518, state_kilobyte = 0.378, crowded_l2_kilobyte = 0.125;
    float shared_stage = 1.05;  // a factor, with multicast
    float launch = 22860, weight_kilobyte[2] = {198, 54.3};
  } wide;

  // The compact kernel
  struct Compact {
    float latency[2] = {132, 85.9}, chain = 9.01, mma[2] = {0.379, 0.449}, exact_mma = 50.9,
          load = 2.83;
    float gate[2] = {15.9, 21.7}, exact_cell = 1.19, warp[2] = {50.7, 26.7};
    float own_kilobyte[2] = {5.23, 15.7}, global_kilobyte = 0.486, fetch = 405;
    float float32_unit[2] = {9.69, 1.92};  // more for each of a thread's units
    float launch = 7993, wave = 4807, piece = 1.79, packed_kilobyte = 64.5;
  } compact;

  // The fused kernel. `exposed_gemm` is the share of a block's wgmmas that its cells do not hide,
  // by pass and then for one warpgroup, two, or a cluster.
  struct Fused {
    float held = 15.4, held_row = 0.606, shared = 13.4, shared_row = 0.220;
    float cell[2][2] = {{0.313, 0.375}, {0.336, 0.429}}, stored_kilobyte = 6.49;
    float exposed_gemm[2][3] = {{1.00, 0.445, 0.634}, {0.972, 0.422, 0.330}};
    float lone_warp[2] = {1.12, 1.33}, latency[2] = {287, 431}, exchange[2] = {186, 185};
    float sent_kilobyte[2] = {80.1, 151}, crowded[2] = {1.78, 2.58};
    float global_kilobyte[2] = {0.486, 0.421};
    float launch[2] = {16837, 20826}, weight_kilobyte = 22.7, tile = 1273, state_kilobyte = 0.066;
  } fused;
};

// Plans are chosen for a sequence of this length, whatever the real one. Then a new length needs no
// new kernel.
constexpr int kPlannedSteps = 128;

// The gain that a compact plan must promise. In float32, near estimates are often in the wrong
// order.
inline float compact_margin(Format format) { return element_bytes(format) == 4 ? 1.1f : 1.f; }

// The same for a fused plan. Backward, the other kernels' estimates run high where it competes.
inline float fused_margin(bool backward) { return backward ? 1.1f : 1.f; }

// The same for the streamed kernel beside a wide plan. With many rows, its estimates run low.
constexpr float kStreamedMargin = 1.3f;

float estimate_cycles(const Plan& plan, const Shape& shape, const Device& device, int steps,
                      const Costs& cost = {});

inline float estimate_step_cycles(const Plan& plan, const Shape& shape, const Device& device) {
  return estimate_cycles(plan, shape, device, 1) - estimate_cycles(plan, shape, device, 0);
}

// Of XLA's product for the input side of the gates.
float estimate_input_gemm_cycles(const Shape& shape, int steps);

}  // namespace seqops::rnn

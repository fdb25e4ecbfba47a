// How long a plan takes. A resident step lasts as long as one tile's round trip, or as long as all
// tiles need of the busiest resource. Only the order of the estimates matters.
#include <algorithm>
#include <cmath>

#include "rnn/streamed_plan.h"

namespace seqops::rnn {
namespace {

// In cycles, or as factors, fitted by least squares to the times of thousands of plans on an H100.
// Arrays go by pass (forward, backward), and then by home.
constexpr struct {
  float product = 13.1, lone_warp = 0.587, exact_product = 5.79;
  float spilled_piece = 59.5, operand_load = 1.89, emitted_piece = 8.17, late_pass = 434;
  float turn[2][3] = {{188, 183, 698}, {178, 253, 616}};
  float source[2] = {6.05, 4.17}, urgent_gate[2] = {9.35, 0.285}, send = 6.33, exact_cell = 2.3;
  float idle_cell[2] = {499, 2.25}, idle_gate[2] = {0.678, 83.7}, shared_scheduler = 0.536;
  float latency[2][3] = {{246, 439, 992}, {429, 518, 2140}};
  float kilobyte[2][3] = {{1.24, 54.8, 10.2}, {6.58, 36.7, 67.8}};
  float batch_of_packets = 447, busy_kilobyte = 2.04, global_kilobyte = 0.988;
  float block[3] = {1.01, 6.1, 17.3}, warp[2] = {1.89, 0.378};
} kCost;

// Fitted likewise. `stage` goes by whether products are exact, then by the halves of a tile's rows.
constexpr struct {
  float stage[2][2] = {{459, 527}, {2390, 4020}}, gate[2] = {678, 3620};
  float swap = 7560, global_kilobyte = 0.413;
} kStreamedCost;

float product_cycles(const Plan& plan, bool exact) {
  const int slots = plan.passes * plan.chunks, stack = plan.held.stack;
  const float rate =
      (plan.product_warps > 4 ? 1 : kCost.lone_warp) * (exact ? kCost.exact_product : 1);
  return 2 * slots * stack * kCost.product * rate +
         plan.spilled_slots() * stack * kCost.spilled_piece +
         plan.product_warps * slots * kCost.operand_load +
         plan.passes * stack * kCost.emitted_piece +
         (plan.passes - plan.held.passes) * kCost.late_pass;
}

// The maximum, rounded off: two limits that are close also hold each other up.
float soft_max(std::initializer_list<float> limits) {
  float sum = 0;
  for (const float limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

float estimate_cycles(const Plan& plan, const Shape& shape) {
  const bool exact = shape.format == Format::kFloat32;
  const int pass = shape.backward, home = int(plan.home), size = element_bytes(shape.format);
  const float product = product_cycles(plan, exact);

  const int packet_lanes = 16 / (plan.strand * size),
            sources = plan.slices * (pass ? plan.blocks : shape.gates());
  const float gates = (shape.gates() + 1) * plan.strand * (exact ? kCost.exact_cell : 1);
  const int sends = plan.home == Home::kCluster && !pass ? ceil_div(plan.blocks, packet_lanes) : 0;
  const float urgent = sources * plan.strand * kCost.source[pass] +
                       gates * kCost.urgent_gate[pass] + sends * kCost.send;
  const float cells = urgent + kCost.idle_cell[pass] + gates * kCost.idle_gate[pass];
  const auto crowding = [](int threads) { return 1 + (threads > 128) * kCost.shared_scheduler; };

  const float kilobytes =
      plan.blocks * plan.rows * plan.units * size * (pass ? plan.slices : 1) / 1024.f;
  const float transfer = kilobytes * kCost.kilobyte[pass][home];
  int batches = pass ? ceil_div(sources, packet_lanes * (plan.strand == 4 ? 4 : 8))
                     : ceil_div(plan.chunks, 4);
  if (plan.home != Home::kGrid) batches = 1;
  const float waits = (batches - 1) * kCost.batch_of_packets + plan.blocks * kCost.block[home] +
                      plan.product_warps * kCost.warp[pass];

  const int64_t teams = int64_t(plan.teams_per_layer) * shape.layers();
  const float waves = ceil_div(teams, plan.teams_at_once);
  const float elements = float(shape.layers()) * shape.rows * shape.units / waves;
  const float step = soft_max({
      kCost.latency[pass][home] + product + urgent * crowding(plan.tile_threads) + transfer + waits,
      plan.tiles * (product + kCost.turn[pass][home]),
      cells * crowding(plan.tiles * plan.tile_threads),
      plan.tiles * transfer * kCost.busy_kilobyte,
      elements * (2 * shape.gates() + 3) * size / 1024 * kCost.global_kilobyte,
  });
  const float weights = plan.product_warps * plan.passes * plan.chunks * plan.held.stack;
  return waves * ((plan.home == Home::kBlock ? 4000 : 8000) + 40 * weights + step * shape.steps);
}

float estimate_streamed_cycles(const Shape& shape, const Device& device) {
  const StreamedPlan plan(shape, device);
  const int size = element_bytes(shape.format), halves = 1 + (shape.rows > kStreamedTile / 2);
  const float stage = kStreamedCost.stage[shape.format == Format::kFloat32][halves - 1] *
                      (plan.columns + kStreamedTile) / (2 * kStreamedTile);
  const float cells =
      kStreamedCost.gate[shape.backward] * (shape.gates() + 1) * halves * (size + 2) / 4;
  const float tile =
      (stage * plan.stages + cells) / plan.slices + shape.backward * kStreamedCost.swap;
  const float elements = float(shape.layers()) * shape.rows * shape.units;
  return (shape.steps + 2.f) *
         (ceil_div(plan.tiles, device.multiprocessors) * tile +
          elements * (2 * shape.gates() + 3) * size / 1024 * kStreamedCost.global_kilobyte);
}

}  // namespace seqops::rnn

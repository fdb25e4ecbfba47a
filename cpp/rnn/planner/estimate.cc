// A persistent step lasts as long as one tile's round trip, or as long as all tiles need of the
// busiest resource.
#include "rnn/planner/estimate.h"

#include <bit>
#include <cmath>

namespace seqops::rnn {
namespace {

// How much of the streamed weights stays in L2 from one reading to the next, which goes backwards.
constexpr float kKilobytesInL2 = 24 * 1024;

// What one step reads and writes of the sequences, for this many units over all rows.
float sequence_kilobytes(const Shape& shape, float units) {
  return units * (2 * shape.gates + 3) * element_bytes(shape.format) / 1024;
}

float all_units(const Shape& shape) { return float(shape.layers()) * shape.rows * shape.units; }

float gemm_cycles(const Plan& plan, const Shape& shape, const Costs& cost) {
  const int pass = shape.backward, mmas = 2 * plan.slots();
  const float exact = shape.format == Format::kFloat32 ? cost.exact_mma : 1;
  const float issuing =
      mmas * plan.stack * cost.mma * (plan.gemm_warps > 4 ? 1 : cost.lone_warp) * exact;
  const float waiting = float(mmas) / plan.ways() * cost.chain[pass];
  const float loading =
      plan.shared_slots() * plan.stack * plan.gemm_warps * cost.shared_piece / kMaxGemmWarps +
      plan.gemm_warps * plan.slots() * cost.operand_load;
  const float emitting =
      plan.passes * plan.stack * cost.emitted_piece + plan.sums_bytes / 1024.f * cost.sums_kilobyte;
  const float all = issuing + waiting + loading + !pass * emitting +
                    (plan.rows > 4) * plan.passes * plan.stack * cost.upper_piece[pass] +
                    std::max(plan.passes - 2, 0) * cost.late_target;
  return all * cost.stack[pass][plan.stack - 1] * (plan.shared_slots() ? cost.sharing[pass] : 1);
}

// What a grid's threads spend on their packets: forward the GEMM's, and backward the cells'.
float packet_cycles(const Plan& plan, const Shape& shape, const Costs& cost) {
  if (plan.scope != Scope::kGrid) return 0;
  const int bytes = plan.blocks * plan.splits * plan.units_per_thread * element_bytes(shape.format);
  return shape.backward ? ceil_div(bytes, 16) * cost.packet[1 + plan.sums_copies]
                        : plan.chunks * cost.packet[0];
}

// The maximum, rounded off: two limits that are close also hold each other up.
float soft_max(std::initializer_list<float> limits) {
  float sum = 0;
  for (const float limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

float persistent_cycles(const Plan& plan, const Shape& shape, int steps, const Costs& cost) {
  const int pass = shape.backward, scope = int(plan.scope), size = element_bytes(shape.format);
  const bool grid = plan.scope == Scope::kGrid, exact = shape.format == Format::kFloat32;
  const float gemm = gemm_cycles(plan, shape, cost), packets = packet_cycles(plan, shape, cost);

  const int sources = !pass  ? plan.splits * shape.gates
                      : grid ? 0
                             : plan.sums_bytes / plan.sums_stride;
  const int sends = plan.scope == Scope::kCluster && !pass
                        ? ceil_div(plan.blocks * plan.units_per_thread * size, 16)
                        : 0;
  const float gates = (shape.gates + 1) * plan.units_per_thread * (exact ? cost.exact_cell : 1);
  const float urgent =
      sources * plan.units_per_thread * cost.source[pass] + gates * cost.urgent_gate[pass] +
      sends * cost.send +
      cost.units_per_thread[pass][std::countr_zero(unsigned(plan.units_per_thread * size)) - 1];
  const float cells = urgent + cost.idle_cell[pass] + gates * cost.idle_gate[pass] + pass * packets;
  const float own = sequence_kilobytes(shape, plan.tiles * plan.rows * plan.units) *
                    cost.own_kilobyte[pass][shape.gates * plan.units_per_thread * size > 16];
  const auto crowding = [&](int threads) { return 1 + (threads > 128) * cost.shared_scheduler; };

  // What a block receives for one tile.
  const float kilobytes =
      plan.blocks * plan.rows * plan.units * size * (pass ? plan.splits : 1) / 1024.f;
  const float messages =
      sends ? plan.blocks * plan.rows * plan.units / plan.units_per_thread / 32.f : 0;
  const float narrow = plan.scope == Scope::kCluster && plan.run_bytes < kChunkBytes
                           ? cost.narrow[pass][plan.run_bytes / 32]
                           : 1;
  const float transfer =
      (kilobytes * cost.kilobyte[pass][scope] + messages * cost.message) * narrow;
  const float waits = cost.latency[pass][scope] + plan.blocks * cost.block[scope] +
                      plan.gemm_warps * cost.warp[pass];
  float turn = cost.turn[pass][scope] + kilobytes * cost.turn_kilobyte[pass][scope];
  if (grid && !pass) turn += packets + !prefetches_h(plan.tiles) * cost.turn_with_fetch;

  const int64_t groups = int64_t(plan.groups_per_layer) * shape.layers();
  const float waves = ceil_div(groups, plan.groups_at_once);
  const float memory = sequence_kilobytes(shape, all_units(shape)) / waves * cost.global_kilobyte;
  const float on_chip = (plan.units_per_thread == 4 ? cost.four_units[pass] : 1) *
                        soft_max({
                            waits + (plan.tiles - 1) * cost.other_tile[pass] + gemm +
                                urgent * crowding(plan.tile_threads) + transfer + packets +
                                memory * cost.exposed_memory[pass][plan.tiles > 1],
                            plan.tiles * (gemm + turn),
                            cells * crowding(plan.tiles * plan.tile_threads) + own,
                            plan.tiles * transfer * cost.busy_kilobyte,
                            grid * groups / waves * plan.blocks * plan.tiles * kilobytes *
                                cost.mailbox_kilobyte[pass],
                        });
  const float step = soft_max({on_chip, memory});
  const float pieces = plan.gemm_warps * plan.slots() * plan.stack;
  return cost.launch[scope] + plan.weight_bytes / 1024 * cost.packed_kilobyte +
         waves * (cost.wave[scope] + pieces * cost.held_piece + step * steps);
}

float compact_cycles(const Plan& plan, const Shape& shape, int steps, const Costs::Compact& cost) {
  const int pass = shape.backward, warps = plan.gemm_warps * plan.resident_blocks;
  const bool exact = shape.format == Format::kFloat32;
  const float chain = plan.chunks, mmas = chain * plan.stack;
  const float gemm = mmas * cost.mma[pass] * (exact ? cost.exact_mma : 1);
  const float cells =
      (shape.gates + 1) * plan.units_per_thread * cost.gate[pass] * (exact ? cost.exact_cell : 1);
  const float own = sequence_kilobytes(shape, plan.resident_blocks * plan.rows * plan.units);
  const float on_chip =
      cost.latency[pass] + chain * cost.chain + warps * chain * cost.load +
      ceil_div(warps, 4) * (gemm + cells + cost.warp[pass]) + own * cost.own_kilobyte[pass] +
      (element_bytes(shape.format) == 4) * plan.units_per_thread * cost.float32_unit[pass];

  const int64_t groups = int64_t(plan.groups_per_layer) * shape.layers();
  const float waves = ceil_div(groups, plan.groups_at_once);
  const float memory = sequence_kilobytes(shape, all_units(shape)) / waves * cost.global_kilobyte;
  return cost.launch + plan.weight_bytes / 1024 * cost.packed_kilobyte +
         warps * mmas * cost.piece * std::min<float>(waves, shape.layers()) +
         waves * (cost.wave + soft_max({on_chip, memory, cost.fetch / plan.fetch_depth}) * steps);
}

float streamed_cycles(const Shape& shape, const Device& device, int steps, const Costs& cost) {
  const StreamedPlan plan = streamed_plan(shape, device);
  const int size = element_bytes(shape.format), halves = 1 + (shape.rows > kStreamedTile / 2);
  const float stage = cost.stage[shape.format == Format::kFloat32][halves - 1] *
                      (plan.columns + kStreamedTile) / (2 * kStreamedTile);
  const float cells =
      cost.streamed_gate[shape.backward] * (shape.gates + 1) * halves * (size + 2) / 4;
  const float tile =
      (stage * plan.stages + cells) / plan.splits + cost.streamed_step[shape.backward];
  const float weights =
      float(shape.layers()) * shape.gates * shape.units * shape.units * size / 1024;
  const float step =
      ceil_div(plan.tiles, device.multiprocessors) * tile +
      std::max(weights - kKilobytesInL2, 0.f) * cost.streamed_dram_kilobyte[shape.backward] +
      sequence_kilobytes(shape, all_units(shape)) * cost.streamed_kilobyte;
  return cost.streamed_launch + plan.operands_start / 1024 * cost.packed_kilobyte +
         (steps + 1.f) * step;
}

// `missed` is the share of the streamed weights that comes from DRAM.
float wide_stage_cycles(const WidePlan& plan, float missed, const Costs::Wide& cost) {
  const float streamed = float(plan.streamed_stages()) / plan.stages;
  return soft_max({
      plan.gemm_groups * plan.columns * cost.column,
      // Shared memory delivers both factors, and takes in what is copied.
      plan.gemm_groups * (cost.least_stage + plan.columns * cost.stage_column),
      (plan.operand_bytes() + streamed * plan.weight_bytes() / plan.sharers) / 1024 * cost.kilobyte,
      (cost.ring_latency + (plan.sharers > 1) * cost.sharer_latency +
       std::sqrt(missed) * cost.dram_latency) /
          (plan.slots - 1) * (plan.slots <= plan.turns * plan.stages),
      (streamed > 0) * cost.streamed_stage,
  });
}

float wide_cycles(const WidePlan& plan, int layers_at_once, const Shape& shape, int steps,
                  const Costs::Wide& cost) {
  const int pass = shape.backward, size = element_bytes(shape.format);
  const float streamed = layers_at_once * plan.streamed_bytes() / 1024.f;
  const float from_dram = std::max(streamed - kKilobytesInL2, 0.f);
  const int readers = plan.row_groups / plan.sharers;  // of each streamed weight
  const float missed = from_dram / std::max(streamed, 1.f);
  const float stage =
      wide_stage_cycles(plan, missed, cost) * (plan.sharers > 1 ? cost.shared_stage : 1);
  const float own_sums =
      plan.gemm_groups * plan.own_rows() * plan.columns * plan.sum_bytes / 1024.f;
  const float gemm = plan.stages * stage + cost.turn +
                     own_sums * ((plan.splits - 1) * cost.sent_kilobyte[0] + cost.sent_kilobyte[1]);

  const int busy = std::min(plan.own_rows(), plan.pass_rows()) * plan.units / kUnitsPerThread;
  const float sectors = plan.units * size % 32 ? cost.partial_sectors[pass] : 1;
  const float visit = (cost.visit[pass] + (shape.gates + 1) * size / 2 * cost.visit_gate[pass]) *
                      (busy > 128 ? cost.crowded[pass] : 1) * sectors;
  const float cells = plan.gemm_groups * plan.passes() * visit;
  const float exchange =
      cost.exchange + (plan.splits > 1) * cost.split_exchange +
      (plan.visits() > 1 ? cost.late_exchange + cells : cost.urgent[pass] * visit);

  const float waves = ceil_div(shape.layers(), layers_at_once);
  const float sequences = sequence_kilobytes(shape, all_units(shape)) / waves * sectors;
  const float states = !plan.holds_states * all_units(shape) / waves * 4 * sizeof(float) / 1024;
  const float copied =
      plan.turns * (readers * streamed +
                    layers_at_once * plan.blocks() * plan.stages * (plan.operand_bytes() / 1024.f));
  const float step = soft_max({
      // No weights come from DRAM during the exchange, as the ring is full.
      exchange + soft_max({gemm, from_dram * cost.exposed_dram_kilobyte}),
      plan.turns * (gemm + cost.sharing[plan.gemm_groups > plan.sums_copies] * cells),
      plan.turns * cells,
      sequences * cost.global_kilobyte +
          copied * (cost.l2_kilobyte + missed * cost.crowded_l2_kilobyte) +
          plan.turns * from_dram * cost.dram_kilobyte + states * cost.state_kilobyte,
  });
  const float weights = plan.stages * plan.weight_bytes() / 1024.f * cost.weight_kilobyte[pass];
  return waves * (cost.launch + weights + steps * step);
}

float fused_cycles(const Plan& whole, const Shape& shape, const Device& device, int steps,
                   const Costs::Fused& cost) {
  const FusedPlan& plan = whole.fused;
  const int pass = shape.backward, kind = plan.groups - 1 + (plan.blocks > 1);
  const float gemm =
      plan.groups * (plan.hidden_wgmmas() * std::max(cost.held, plan.rows * cost.held_row) +
                     plan.input_wgmmas() * (cost.shared + plan.rows * cost.shared_row));
  const float cells = plan.own_units() * plan.rows * cost.cell[pass][!plan.has_split_gate()] +
                      plan.offset(plan.stored()) / 1024.f * cost.stored_kilobyte;
  const float sent = (plan.blocks - 1) * plan.offset(1 << kYSequence) / 1024.f;
  const float chain = gemm * cost.exposed_gemm[pass][kind] +
                      cells * (kind ? 1 : cost.lone_warp[pass]) + cost.latency[pass] +
                      (plan.blocks > 1) * cost.exchange[pass] + sent * cost.sent_kilobyte[pass];

  const int64_t clusters = int64_t(whole.groups_per_layer) * shape.layers();
  const float waves = ceil_div(clusters, whole.groups_at_once);
  const float resident =
      std::min<int64_t>(plan.resident_blocks, ceil_div(clusters, device.multiprocessors));
  const int gates = shape.gates, arrays = pass         ? 2 * (gates + 1 + plan.has_split_gate())
                                          : plan.saves ? gates + 3
                                                       : 1;
  const float kilobytes = all_units(shape) *
                          (arrays + float(shape.inputs) / shape.units / shape.directions) *
                          plan.element_bytes / 1024;
  const float step = soft_max({chain, resident * gemm, resident * cells * cost.crowded[pass],
                               kilobytes / waves / whole.tiles * cost.global_kilobyte[pass]});
  return cost.launch[pass] +
         all_units(shape) * (1 + pass * shape.biases) / 256 * cost.state_kilobyte +
         waves * (plan.weight_bytes() / 1024 * cost.weight_kilobyte +
                  whole.tiles * (cost.tile + step * (steps + pass)));
}

}  // namespace

float estimate_input_gemm_cycles(const Shape& shape, int steps) {
  const float size = element_bytes(shape.format), gates = all_units(shape) * shape.gates;
  const float kilobytes =
      (gates + float(shape.instances) * shape.rows * shape.inputs) * size / 1024;
  return 4000 +
         steps * soft_max({kilobytes * .5f, gates * shape.inputs * (size == 2 ? 1 : 3) / 2e5f});
}

float estimate_cycles(const Plan& plan, const Shape& shape, const Device& device, int steps,
                      const Costs& cost) {
  switch (plan.scope) {
    case Scope::kStreamed:
      return streamed_cycles(shape, device, steps, cost);
    case Scope::kCompact:
      return compact_cycles(plan, shape, steps, cost.compact);
    case Scope::kFused:
      return fused_cycles(plan, shape, device, steps, cost.fused);
    case Scope::kWide:
      return wide_cycles(plan.wide, plan.groups_at_once, shape, steps, cost.wide);
    default:
      return persistent_cycles(plan, shape, steps, cost);
  }
}

}  // namespace seqops::rnn

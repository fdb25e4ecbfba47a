#include "rnn/plan.h"

#include <algorithm>
#include <cmath>

namespace seqops::rnn {
namespace {

bool allows(int fixed, int value) { return fixed == 0 || fixed == value; }

int sums_element_bytes(const Shape& shape) {
  return shape.backward ? element_bytes(shape.format) : 4;
}

// Derives the rest of a plan from its choices. False if it does not fit.
bool complete(Plan& plan, const Shape& shape, const Device& device, int64_t workspace_bytes) {
  const int size = element_bytes(shape.format);
  const int own = shape.gates() * plan.units, all = plan.blocks * plan.units;
  const int depth_chunks = ceil_div((shape.backward ? own : all) * size, kChunkBytes);
  if (plan.slices > depth_chunks) return false;
  plan.extent = shape.backward ? all : own;
  plan.chunks = ceil_div(depth_chunks, plan.slices);
  plan.passes = ceil_div(plan.extent, 16 * plan.stack) * plan.slices;
  plan.warp_chunks = ceil_div(plan.passes, plan.product_warps) * plan.chunks;

  // The extra 16 or 32 bytes put consecutive rows in different banks.
  plan.operand_stride = plan.slices * plan.chunks * kChunkBytes + 16;
  plan.operand_bytes = plan.rows * plan.operand_stride;
  plan.sums_stride = shape.backward ? plan.units * size : round_up(plan.extent * 4, 128) + 32;
  plan.sums_bytes = (shape.backward ? plan.blocks : 1) * plan.slices * plan.rows * plan.sums_stride;
  const int sums_copies = shape.backward && plan.home == Home::kCluster ? 2 : 1;
  plan.tile_bytes = 2 * plan.operand_bytes + sums_copies * plan.sums_bytes;
  const int64_t warp_bytes = int64_t(plan.warp_chunks) * plan.stack * kChunkWeightBytes;
  const int64_t spilled = std::max<int64_t>(warp_bytes - kRegisterChunks * kChunkWeightBytes, 0);
  const int64_t shared = kBarrierBytes + plan.tiles * plan.tile_bytes + plan.product_warps * spilled;
  if (shared > device.shared_bytes) return false;
  plan.shared_bytes = int(shared);

  plan.weight_bytes = int64_t(shape.layers()) * plan.blocks * plan.product_warps * warp_bytes;
  plan.workspace_bytes = plan.weight_bytes;
  if (plan.home == Home::kGrid) {
    plan.mailbox_bytes = shape.backward ? plan.blocks * plan.sums_bytes : plan.operand_bytes;
    const int64_t teams =
        std::min<int64_t>(plan.teams_at_once, int64_t(plan.teams_per_layer) * shape.layers());
    plan.workspace_bytes += teams * plan.tiles * (kCounterBytes + 2 * plan.mailbox_bytes);
  }
  return plan.workspace_bytes <= workspace_bytes;
}

// A step takes as long as one tile's round trip, or as all tiles need of the busiest resource.
float estimate_cycles(const Plan& plan, const Shape& shape) {
  const bool exact = shape.format == Format::kFloat32;
  const float per_scheduler = ceil_div(std::min(plan.passes, plan.product_warps), 4);
  const float warps = std::min(plan.passes, plan.product_warps);
  const float rounds = plan.warp_chunks / plan.chunks;
  const float mmas = 2.f * plan.warp_chunks * plan.stack;
  const float spilled = std::max(plan.warp_chunks * plan.stack - kRegisterChunks, 0);
  const float tensor = per_scheduler * mmas * (exact ? 24 : 7);
  const float loads = warps * (4 * plan.warp_chunks + 8 * spilled);
  const float serial = plan.warp_chunks * 40 + spilled * 20;
  const float product = std::max({tensor, loads, serial}) + rounds * (40 + 15 * plan.stack);

  const float sources = (shape.backward ? plan.blocks : shape.gates()) * plan.slices;
  const float work = (10 + 15 * shape.gates()) * (exact ? 2.5f : 1.f) * plan.strand;
  const float urgent = sources * (2 + 1.5f * plan.strand) + (shape.backward ? 0.3f : 1.f) * work;
  const float all_cells = urgent + 120 + (shape.backward ? 1.3f : 0.3f) * work;
  const float cell_warps = ceil_div(plan.tile_threads / 32, 4);
  const float all_cell_warps = ceil_div(plan.tiles * plan.tile_threads / 32, 4);

  const float bytes = float(plan.blocks) * plan.rows * plan.units *
                      (shape.backward ? plan.slices * sums_element_bytes(shape)
                                      : element_bytes(shape.format));
  float latency = 0, transfer = 0;
  if (plan.home == Home::kCluster) latency = 280 + 6 * plan.blocks, transfer = bytes / 20;
  if (plan.home == Home::kGrid) latency = 2400 + 4 * plan.blocks, transfer = bytes / 16;

  const float trip = 220 + product + cell_warps * urgent + latency + transfer;
  const float busiest = std::max(
      {plan.tiles * (product + 60), plan.tiles * transfer, all_cell_warps * all_cells * 1.3f});
  const float step = std::max(trip, busiest) + 0.15f * std::min(trip, busiest);
  const float waves = ceil_div(int64_t(plan.teams_per_layer) * shape.layers(), plan.teams_at_once);
  const float start = 5000 + plan.product_warps * plan.warp_chunks * plan.stack * 30.f;
  return waves * (start + step * shape.steps);
}

class Search {
 public:
  Search(const Shape& shape, const Device& device, int64_t workspace_bytes, const Overrides& fixed)
      : shape_(shape), device_(device), workspace_bytes_(workspace_bytes), fixed_(fixed) {}

  std::vector<Plan> run() {
    for (int units = 8; units <= std::min(shape_.units, 1024); units += 8) {
      Plan plan{};
      plan.units = units, plan.blocks = ceil_div(shape_.units, units);
      const bool tight = round_up(ceil_div(shape_.units, plan.blocks), 8) == units;
      if (!tight || !allows(fixed_.blocks, plan.blocks)) continue;
      if (plan.blocks == 1) try_home(plan, Home::kBlock, device_.multiprocessors);
      if (plan.blocks > 1 && plan.blocks <= kMaxCluster) {
        try_home(plan, Home::kCluster, device_.clusters[plan.blocks]);
      }
      if (plan.blocks > 1) try_home(plan, Home::kGrid, device_.multiprocessors / plan.blocks);
    }
    return found_;
  }

 private:
  void try_home(Plan plan, Home home, int teams_at_once) {
    if (teams_at_once == 0) return;
    if (!fixed_.home.empty() && fixed_.home != kHomeNames[int(home)]) return;
    plan.home = home, plan.teams_at_once = teams_at_once;
    for (plan.tiles = 1; plan.tiles <= std::min(kMaxTiles, shape_.rows); ++plan.tiles) {
      if (!allows(fixed_.tiles, plan.tiles)) continue;
      int64_t fewest_waves = INT64_MAX;
      for (plan.rows = 1; plan.rows <= kTileRows; ++plan.rows) {
        if (!allows(fixed_.rows, plan.rows)) continue;
        plan.teams_per_layer = ceil_div(shape_.rows, plan.tiles * plan.rows);
        // More rows make a step slower, so they must save a wave.
        const int64_t waves =
            ceil_div(int64_t(plan.teams_per_layer) * shape_.layers(), teams_at_once);
        if (waves < fewest_waves) try_warps(plan);
        fewest_waves = std::min(fewest_waves, waves);
      }
    }
  }

  void try_warps(Plan plan) {
    for (int strand : {2, 4}) {
      plan.strand = strand;
      plan.tile_threads = round_up(plan.rows * plan.units / strand, 32);
      for (int warps : {4, 8}) {
        plan.product_warps = warps;
        const bool fits = 32 * warps + plan.tiles * plan.tile_threads <= kResidentThreads;
        if (fits && allows(fixed_.strand, strand) && allows(fixed_.warps, warps)) try_products(plan);
      }
    }
  }

  void try_products(Plan plan) {
    for (plan.stack = 1; plan.stack <= 4; plan.stack *= 2) {
      for (plan.slices = 1; plan.slices <= plan.product_warps; plan.slices *= 2) {
        if (!allows(fixed_.stack, plan.stack) || !allows(fixed_.slices, plan.slices)) continue;
        if (!complete(plan, shape_, device_, workspace_bytes_)) continue;
        plan.cycles = estimate_cycles(plan, shape_);
        found_.push_back(plan);
      }
    }
  }

  const Shape& shape_;
  const Device& device_;
  const int64_t workspace_bytes_;
  const Overrides& fixed_;
  std::vector<Plan> found_;
};

}  // namespace

std::vector<Plan> all_plans(const Shape& shape, const Device& device, int64_t workspace_bytes,
                            const Overrides& overrides) {
  return Search(shape, device, workspace_bytes, overrides).run();
}

Plan choose_plan(const Shape& shape, const Device& device, int64_t workspace_bytes,
                 const Overrides& overrides) {
  const std::vector<Plan> plans = all_plans(shape, device, workspace_bytes, overrides);
  const Plan plan = plans.empty() ? Plan{Home::kStreamed} : std::ranges::min(plans, {}, &Plan::cycles);
  if (!overrides.home.empty() && overrides.home != kHomeNames[int(plan.home)]) {
    throw std::runtime_error("this layer does not fit the home " + std::string(overrides.home));
  }
  return plan;
}

WorkspaceTerms workspace_terms(int gates, int units, int directions, int element_bytes) {
  constexpr int64_t kMostBlocks = 160, kMostResidentBytes = kMostBlocks * 352 * 1024;
  const int64_t padded = units + 64;
  const int64_t weights = 3 * gates * padded * padded * element_bytes / 2 + 128 * 1024;
  // Streamed: one operand, and the sums of every slice. Backward has the wider operand and may
  // take all slices, forward has the wider sums and takes 1 / gates of the slices.
  const int64_t streamed = int64_t(units) * (gates * element_bytes + kMaxStreamedSlices * 4);
  // Grid: two mailboxes for each block that a row's team can have.
  const int64_t team = std::min<int64_t>(units / 8, kMostBlocks);
  const int64_t cap = ceil_div(kMostBlocks * 4 * kTileRows, team * directions);
  return {directions * streamed, directions * team * 2 * padded * element_bytes, cap,
          directions * std::min(weights, kMostResidentBytes)};
}

}  // namespace seqops::rnn

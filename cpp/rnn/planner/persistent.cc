// Lists the persistent kernel's plans.
#include <algorithm>

#include "rnn/planner/estimate.h"

namespace seqops::rnn {
namespace {

// Every slot is unrolled. This many pieces fill shared memory, from all but one of the warps.
constexpr int kMaxPieces = 48;

// Fills in how the GEMM warps share the work, in at least `plan.passes` passes. False if that is
// wasteful or does not fit.
bool divide_gemm(Plan& plan, const Shape& shape) {
  const int own = shape.gates * plan.units, all = plan.blocks * plan.units;
  const int size = element_bytes(shape.format);
  const int all_chunks = ceil_div((shape.backward ? own : all) * size, kChunkBytes);
  const bool grid = plan.scope == Scope::kGrid;
  plan.m = shape.backward ? all : own;
  const int stacks = ceil_div(plan.m, 16 * plan.stack);
  // In a grid each warp fetches its own split of h, so no two should share one.
  const int needed = ceil_div(stacks, grid && !shape.backward ? 1 : kMaxGemmWarps / plan.splits);
  if (plan.passes > 1 && (needed > 1 || stacks == 1)) return false;
  plan.passes = std::max(plan.passes, needed);
  plan.chunks = ceil_div(all_chunks, plan.splits);
  plan.gemm_warps = ceil_div(stacks, plan.passes) * plan.splits;
  plan.held_slots = std::min(plan.slots(), kMaxHeldPieces / plan.stack);
  const bool wasteful = 3 * plan.splits * plan.chunks > 4 * all_chunks;
  // A grid's backward sums travel as whole packets.
  const bool whole_packets = !grid || !shape.backward || 2 * plan.stack * size % kVectorBytes == 0;
  return !wasteful && whole_packets && int64_t(plan.slots()) * plan.stack <= kMaxPieces;
}

int sums_copies(const Plan& plan, const Shape& shape, const Device& device) {
  // In a cluster the next sums may come before the last are read. Forward they wait for an h that
  // was computed from the last, but racecheck does not follow st.async.
  if (plan.scope == Scope::kCluster) return shape.backward || device.target.for_racecheck ? 2 : 1;
  if (plan.scope == Scope::kBlock || !shape.backward) return 1;
  // A thread with one unit has few packets, and the registers to wait for them.
  return plan.units_per_thread > 1 && device.architecture().has_atomic_cp_async();
}

// Fills in where everything lies. False if it does not fit.
bool lay_out(Plan& plan, const Shape& shape, const Device& device, int64_t workspace_bytes) {
  const bool grid = plan.scope == Scope::kGrid;
  const int own_bytes = plan.units * element_bytes(shape.format);
  const int k_bytes = plan.splits * plan.chunks * kChunkBytes;
  plan.run_bytes = std::min(own_bytes & -own_bytes, kChunkBytes);
  // The odd strides put neighbouring rows in different banks.
  if (shape.backward) {
    plan.operand_stride = k_bytes | kChunkBytes;
    plan.operand_bytes = plan.rows * plan.operand_stride;
    plan.sums_stride = plan.rows * own_bytes;
    const int sources = plan.blocks * plan.splits;
    if (!grid && sources > kMaxCluster) return false;
    plan.sums_bytes = sources * plan.sums_stride;
  } else {
    plan.operand_bytes = kTileRows * k_bytes;
    plan.sums_stride = round_up(plan.m * 4, 128) + 32;
    plan.sums_bytes = plan.splits * plan.rows * plan.sums_stride;
  }
  const int operands = grid && !shape.backward ? 2 : 2 * plan.tiles;
  plan.sums_copies = sums_copies(plan, shape, device);
  const int64_t slot_bytes = plan.gemm_warps * plan.stack * kPieceBytes;
  plan.sums_start = round_up(kBarrierBytes + operands * plan.operand_bytes, 128);
  plan.weights_start =
      round_up(plan.sums_start + plan.tiles * plan.sums_copies * plan.sums_bytes, 128);
  plan.shared_bytes = plan.weights_start + plan.shared_slots() * slot_bytes;
  if (plan.shared_bytes > device.shared_bytes) return false;

  plan.weight_bytes = slot_bytes * shape.layers() * plan.blocks * plan.slots();
  plan.workspace_bytes = plan.weight_bytes;
  if (grid) {
    plan.mailbox_bytes = shape.backward ? plan.blocks * plan.sums_bytes : plan.operand_bytes;
    const int64_t groups =
        std::min<int64_t>(plan.groups_at_once, int64_t(plan.groups_per_layer) * shape.layers());
    plan.workspace_bytes += groups * plan.tiles * 2 * plan.mailbox_bytes;
  }
  return plan.workspace_bytes <= workspace_bytes;
}

class Search {
 public:
  Search(const Shape& shape, const Device& device, int64_t workspace_bytes, const Overrides& fixed)
      : shape_(shape), device_(device), workspace_bytes_(workspace_bytes), fixed_(fixed) {}

  std::vector<Plan> run() {
    for (int units = 8; units <= std::min(round_up(shape_.units, 8), 1024); units += 8) {
      Plan plan{};
      plan.units = units, plan.blocks = ceil_div(shape_.units, units);
      const bool tight = round_up(ceil_div(shape_.units, plan.blocks), 8) == units;
      if (!tight) continue;
      if (plan.blocks == 1) try_scope(plan, Scope::kBlock, device_.multiprocessors);
      if (plan.blocks > 1 && plan.blocks <= kMaxCluster) {
        try_scope(plan, Scope::kCluster, device_.clusters[plan.blocks]);
      }
      if (plan.blocks > 1) try_scope(plan, Scope::kGrid, device_.multiprocessors / plan.blocks);
    }
    return found_;
  }

 private:
  void try_scope(Plan plan, Scope scope, int groups_at_once) {
    if (groups_at_once == 0 || !fixed_.allows_scope(scope)) return;
    plan.scope = scope, plan.groups_at_once = groups_at_once;
    for (plan.tiles = 1; plan.tiles <= std::min(kMaxTiles, shape_.rows); ++plan.tiles) {
      if (!allows(fixed_.tiles, plan.tiles)) continue;
      int64_t fewest_waves = INT64_MAX;
      for (plan.rows = 1; plan.rows <= kTileRows; ++plan.rows) {
        plan.groups_per_layer = ceil_div(shape_.rows, plan.tiles * plan.rows);
        // More rows make a step slower, so they must save a wave.
        const int64_t waves =
            ceil_div(int64_t(plan.groups_per_layer) * shape_.layers(), groups_at_once);
        if (waves < fewest_waves) try_units_per_thread(plan);
        fewest_waves = std::min(fewest_waves, waves);
      }
    }
  }

  void try_units_per_thread(Plan plan) {
    for (plan.units_per_thread = 1; plan.units_per_thread <= std::min(4, shape_.units);
         plan.units_per_thread *= 2) {
      plan.tile_threads = round_up(plan.rows * plan.units / plan.units_per_thread, 32);
      if (plan.tiles * plan.tile_threads > cell_threads(device_.architecture())) continue;
      if (allows(fixed_.units_per_thread, plan.units_per_thread)) try_gemms(plan);
    }
  }

  void try_gemms(const Plan& cells) {
    for (int stack = 1; stack <= 4; ++stack) {
      for (int splits = 1; splits <= kMaxGemmWarps; splits *= 2) {
        if (!allows(fixed_.stack, stack) || !allows(fixed_.splits, splits)) continue;
        // A second pass halves the warps.
        for (int passes = 1; passes <= 2; ++passes) {
          Plan plan = cells;
          plan.stack = stack, plan.splits = splits, plan.passes = passes;
          if (!divide_gemm(plan, shape_) || !lay_out(plan, shape_, device_, workspace_bytes_))
            continue;
          plan.cycles = estimate_cycles(plan, shape_, device_, kPlannedSteps);
          found_.push_back(plan);
        }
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

std::vector<Plan> persistent_plans(const Shape& shape, const Device& device,
                                   int64_t workspace_bytes, const Overrides& overrides) {
  return Search(shape, device, workspace_bytes, overrides).run();
}

}  // namespace seqops::rnn

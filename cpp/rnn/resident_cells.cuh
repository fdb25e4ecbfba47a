// The cell warps of a resident kernel. Each belongs to one tile and holds its state. Once a warp
// has passed on the next operand, it does its global traffic while the product runs.
#pragma once

#include "rnn/resident_team.cuh"

namespace seqops::rnn {

// A load from L2 fits within a step, but one from DRAM does not.
constexpr int kPrefetchSteps = 6;

// A cell thread's place in its tile.
struct Seat {
  int tile, thread, row, unit;
  bool taken;  // the last warp of a tile may have threads left over

  __device__ Seat(const Plan& plan, int cell_thread) {
    tile = cell_thread / plan.tile_threads, thread = cell_thread % plan.tile_threads;
    const int per_row = plan.units / plan.strand;
    taken = thread < plan.rows * per_row;
    row = taken ? thread / per_row : 0, unit = thread % per_row * plan.strand;
  }
};

template <class Strand, bool kBackward>
__device__ inline Strand strand_at(const Team<kBackward>& team, const Seat& seat) {
  return Strand(team.problem, team.layer, team.first_row + seat.tile * team.plan.rows + seat.row,
                team.rank * team.plan.units + seat.unit, seat.taken);
}

// Sends h to every block of the cluster. Neighbouring lanes first pool theirs into 16 bytes, and
// then share out the receivers.
template <class Packed>
__device__ inline void broadcast(const Team<false>& team, const Seat& seat, const Packed& h,
                                 int offset, int round) {
  constexpr int kLanes = 4 / Packed::kWords;
  uint32_t pooled[4];
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const uint32_t word = h.words[w % Packed::kWords];
    pooled[w] = kLanes == 1 ? word : __shfl_sync(ptx::kAllLanes, word, w / Packed::kWords, kLanes);
  }
  const uint32_t to = ptx::shared_address(resident_shared) + team.operand(seat.tile, round) + (offset & ~15);
  const uint32_t barrier = team.byte_barrier(seat.tile, round);
  if (!seat.taken) return;
#pragma unroll 2
  for (int rank = seat.thread % kLanes; rank < team.plan.blocks; rank += kLanes) {
    ptx::send(ptx::in_block(to, rank), pooled, ptx::in_block(barrier, rank));
  }
}

template <class Math, class Cell, int kUnits>
__device__ void run_cells(const Team<false>& team, const Seat& seat, int steps) {
  using Strand = ForwardStrand<Math, Cell, kUnits>;
  constexpr int kSize = sizeof(typename Math::Element);
  const Problem& p = team.problem;
  const Plan& plan = team.plan;
  Strand strand = strand_at<Strand>(team, seat);
  const int offset = seat.row * plan.operand_stride + (team.rank * plan.units + seat.unit) * kSize;
  const int row_bytes = plan.blocks * plan.units * kSize;

  const auto publish = [&](int round) {
    const auto h = strand.operand();
    if (plan.home == Home::kCluster) {
      broadcast(team, seat, h, offset, round);
      if (seat.thread == 0) {
        ptx::expect_bytes(team.byte_barrier(seat.tile, round), plan.rows * row_bytes);
      }
      return;
    }
    if (plan.home == Home::kGrid) {
      char* mailbox = team.mailbox(seat.tile, round);
      if (seat.taken) h.store(mailbox + offset);
      team.collect(seat.tile, round, seat.thread, mailbox, team.operand(seat.tile, round), plan.operand_bytes);
    } else if (seat.taken) {
      h.store(resident_shared + team.operand(seat.tile, round) + offset);
    }
    team.give_operand(seat.tile);
  };

  strand.start(p);
  auto next = strand.fetch(p, 0);
  for (int step = 1; step < min(kPrefetchSteps, steps); ++step) strand.prefetch(p, step);
  if (steps > 0) publish(0);
  const float* sums = reinterpret_cast<const float*>(resident_shared + team.sums(seat.tile, 0) +
                                                     seat.row * plan.sums_stride) + seat.unit;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto in = next;
    next = strand.fetch(p, min(step + 1, steps - 1));
    strand.prefetch(p, min(step + kPrefetchSteps, steps - 1));

    team.take_sums(seat.tile);
    float product[Cell::kGates][kUnits];
#pragma unroll
    for (int g = 0; g < Cell::kGates; ++g) load_into(product[g], sums + g * plan.units);
#pragma unroll 1
    for (int slice = 1; slice < plan.slices; ++slice) {
#pragma unroll
      for (int g = 0; g < Cell::kGates; ++g) {
        const auto part = Pack<float, kUnits>::load(sums + slice * plan.rows * (plan.sums_stride / 4) + g * plan.units);
#pragma unroll
        for (int u = 0; u < kUnits; ++u) product[g][u] += part[u];
      }
    }
    const auto out = strand.advance(p, step, in, product);
    if (step + 1 < steps) publish(step + 1);
    strand.store(p, step, out);
  }
  strand.finish(p);
  for (int step = steps; step < p.steps; ++step) strand.pad(p, step);
}

template <class Math, class Cell, int kUnits>
__device__ void run_cells(const Team<true>& team, const Seat& seat, int steps) {
  using Strand = BackwardStrand<Math, Cell, kUnits>;
  using Packed = typename Strand::Packed;
  constexpr int kSize = sizeof(typename Math::Element);
  const Problem& p = team.problem;
  const Plan& plan = team.plan;
  Strand strand = strand_at<Strand>(team, seat);

  // Adds up what every slice of every block computed for this strand, in a fixed order.
  const auto receive = [&](int round) {
    if (plan.home == Home::kCluster) {
      if (seat.thread == 0) ptx::expect_bytes(team.byte_barrier(seat.tile, round), plan.sums_bytes);
      team.await_crossing(seat.tile, round);
    } else {
      team.take_sums(seat.tile);
      if (plan.home == Home::kGrid) {
        const char* inbox = team.mailbox(seat.tile, round) + team.rank * plan.sums_bytes;
        team.collect(seat.tile, round, seat.thread, inbox, team.sums(seat.tile, round), plan.sums_bytes);
      }
    }
    const char* from = resident_shared + team.sums(seat.tile, round) + seat.row * plan.sums_stride + seat.unit * kSize;
    const int sources = plan.blocks * plan.slices, stride = plan.rows * plan.sums_stride;
    float product[kUnits] = {};
#pragma unroll 1
    for (int first = 0; first < sources; first += 8) {
      Packed parts[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        parts[i] = first + i < sources ? Packed::load(from + (first + i) * stride) : Packed{};
      }
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        product[u] += ((parts[0][u] + parts[1][u]) + (parts[2][u] + parts[3][u])) +
                      ((parts[4][u] + parts[5][u]) + (parts[6][u] + parts[7][u]));
      }
    }
    strand.absorb(product);
  };

  strand.start(p);
  auto next = strand.fetch(p, max(steps - 1, 0));
  for (int step = max(steps - kPrefetchSteps, 0); step < steps - 1; ++step) strand.prefetch(p, step);
  const int offset = seat.row * plan.operand_stride + seat.unit * kSize;
#pragma unroll 1
  for (int round = 0; round < steps; ++round) {
    const int step = steps - 1 - round;
    const auto ready = strand.prepare(p, next);
    next = strand.fetch(p, max(step - 1, 0));
    strand.prefetch(p, max(step - kPrefetchSteps, 0));

    if (round > 0) receive(round - 1);
    const auto out = strand.retreat(step, ready);
    if (seat.taken) {
      char* to = resident_shared + team.operand(seat.tile, round) + offset;
#pragma unroll
      for (int g = 0; g < Cell::kGates; ++g) out.operand(g).store(to + g * plan.units * kSize);
    }
    team.give_operand(seat.tile);
    strand.store(p, step, out);
  }
  if (steps > 0) receive(steps - 1);
  strand.finish(p);
  for (int step = steps; step < p.steps; ++step) strand.pad(p, step);
}

}  // namespace seqops::rnn

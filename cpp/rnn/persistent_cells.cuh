// The cell warps of a persistent kernel. Each belongs to one tile and holds its state. Once a warp
// has passed on the next operand, it does its global traffic while the product runs.
#pragma once

#include "rnn/mailbox.cuh"
#include "rnn/persistent_weights.cuh"

namespace seqops::rnn {

// A load from L2 fits within a step, but one from DRAM does not.
constexpr int kPrefetchSteps = 8;

// A cell thread's place in its tile. Threads are in the order of what crosses between blocks.
struct ThreadCoords {
  int tile, warp, thread, row, unit;
  bool taken;  // the last warp of a tile may have threads left over

  __device__ ThreadCoords(const Plan& plan, int cell_thread, int element_bytes) {
    tile = __shfl_sync(ptx::kAllLanes, cell_thread / plan.tile_threads, 0);
    warp = cell_thread % plan.tile_threads / 32;
    taken = cell_thread % plan.tile_threads < plan.rows * plan.units / plan.strand;
    thread = taken ? cell_thread % plan.tile_threads : 0;
    const int per_piece = plan.piece_bytes / element_bytes / plan.strand;
    row = thread / per_piece % plan.rows;
    unit = (thread / per_piece / plan.rows * per_piece + thread % per_piece) * plan.strand;
  }

  __device__ bool leads() const { return taken && thread == 0; }

  template <class Strand, class Team>
  __device__ Strand strand(const Team& team) const {
    return Strand(team.problem, team.layer, team.first_row + tile * team.plan.rows + row,
                  team.rank * team.plan.units + unit, taken);
  }
};

// Adds up kSources vectors that lie `stride` bytes apart, in a fixed order.
template <class Element, int kCount, int kSources>
__device__ inline void add_up(float* total, uint32_t from, int stride) {
  if constexpr (kSources == 1) {
    const auto part = ptx::load_shared<Pack<Element, kCount>>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = part[i];
  } else {
    float rest[kCount];
    add_up<Element, kCount, kSources / 2>(total, from, stride);
    add_up<Element, kCount, kSources - kSources / 2>(rest, from + kSources / 2 * stride, stride);
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] += rest[i];
  }
}

// Calls `function` with the first of the counts that is at least `count`, as a constant. The waits
// go inside, so that these branches are behind a warp when its data comes.
template <int kFirst, int... kOthers, class Function>
__device__ inline void with_count(int count, Function function) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (count > kFirst) return with_count<kOthers...>(count, function);
  }
  function(std::integral_constant<int, kFirst>{});
}

// Gives each of some neighbouring lanes the 16 bytes that they hold between them.
template <class Element, int kUnits>
__device__ inline WidePack<Element> pool(const Pack<Element, kUnits>& own) {
  constexpr int kLanes = kWide<Element> / kUnits;
  WidePack<Element> all;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const auto from = [&](int lane) {
      const uint32_t word = own.words[w % own.kWords];
      return kLanes == 1 ? word : __shfl_sync(ptx::kAllLanes, word, lane, kLanes);
    };
    all.words[w] =
        kLanes == 8 ? __byte_perm(from(2 * w), from(2 * w + 1), 0x5410) : from(w / own.kWords);
  }
  return all;
}

template <class Math, class Cell, int kUnits, Home kHome>
__device__ void run_cells(const Team<false, kHome>& team, const ThreadCoords& coords, int steps) {
  using Element = typename Math::Element;
  constexpr int kLanes = kWide<Element> / kUnits, kSums = kUnits * Cell::kGates;
  constexpr int kVector = sums_per_read(kUnits, Cell::kGates);
  const Problem& p = team.problem;
  const Plan& plan = team.plan;
  auto strand = coords.strand<ForwardStrand<Math, Cell, kUnits>>(team);
  const int place =
      team.place_in_h(coords.row, (team.rank * plan.units + coords.unit) * int(sizeof(Element)));
  const int offset =
      ptx::kept((kHome == Home::kGrid ? 0 : team.shared + team.operand(coords.tile)) +
                (kHome == Home::kBlock ? place : place & ~15));
  const int sums = ptx::kept(team.shared + team.sums(coords.tile) + coords.row * plan.sums_stride +
                             coords.unit / kUnits * kVector * 4);
  // The lanes of a packet share out its receivers, and each block starts with different ones.
  const int lane = threadIdx.x % kLanes, shift = team.rank & ((plan.blocks & -plan.blocks) - 1);
  const int receivers = ptx::kept(coords.taken ? plan.blocks - lane : 0),
            receiver = ptx::kept(lane ^ shift);

  const auto expect = [&](int round) {
    if (kHome == Home::kCluster && coords.leads() && round < steps) {
      ptx::mbarrier_arrive_expect_tx(team.byte_barrier(coords.tile, round),
                                     plan.rows * plan.blocks * plan.units * sizeof(Element));
    }
  };
  // A cluster's two copies take turns. From the round's number, the compiler would work out their
  // addresses only once h is ready.
  const uint32_t both = 2 * offset + team.operand_copy(1);
  uint32_t copy = offset, barrier = ptx::kept(team.byte_barrier(coords.tile, 0));
  const auto publish = [&](int round) {
    const bool wanted = round < steps;
    float h[kUnits];
    strand.read_h(h);
    if constexpr (kHome == Home::kBlock) {
      if (coords.taken) ptx::store_shared(offset, as_operand<Math>(h));
      if (wanted) team.give_operand(coords.tile);
    } else if constexpr (kHome == Home::kCluster) {
      const auto packet = pool(as_operand<Math>(h));
#pragma unroll
      for (int i = 0; i < kMaxCluster; i += kLanes) {
        if (!wanted || i >= receivers) break;
        const int rank = receiver ^ i;
        ptx::st_async(ptx::mapa(copy, rank), packet.words, ptx::mapa(barrier, rank));
      }
      copy = both - copy, barrier ^= team.barrier_offset(0, 1);
    } else {
      const bool first = lane == 0;
      if (first) h[0] = mailbox::spare_a_bit<Element>(h[0]);
      const auto packet = pool(as_operand<Math>(h));
      if (wanted && coords.taken && first)
        mailbox::post(team.mailbox(coords.tile, round) + offset, packet, round);
      if (wanted) team.give_operand(coords.tile);
    }
  };
  const auto receive = [&](auto slices, float* product, int round) {
    const uint32_t from = sums + team.sums_copy(round);
    team.take_sums(coords.tile);
#pragma unroll
    for (int i = 0; i < kSums; i += kVector) {
      add_up<float, kVector, decltype(slices)::value>(
          product + i, from + i * (plan.units / kUnits * 4), plan.rows * plan.sums_stride);
    }
  };

  strand.start(p);
  auto next = strand.fetch(p, 0);
  for (int step = 1; step < min(kPrefetchSteps, steps); ++step) strand.prefetch(p, step);
  expect(0);
  publish(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto in = next;
    next = strand.fetch(p, min(step + 1, steps - 1));
    strand.prefetch(p, min(step + kPrefetchSteps, steps - 1));
    expect(step + 1);

    float product[kSums];
    with_count<1, 2, 4, 8>(plan.slices, [&](auto count) { receive(count, product, step); });
    const auto out = strand.advance(p, step, in, product);
    publish(step + 1);
    strand.store(p, step, out);
  }
  strand.finish(p);
  for (int step = steps; step < p.steps; ++step) strand.pad(p, step);
}

// Adds up each strand's sums from a mailbox. Neighbouring lanes read neighbouring packets, lanes
// further apart share out the sources, and in the end they swap what they have.
template <class Element, int kUnits>
__device__ inline void collect_sources(float (&total)[kUnits], uint32_t stage, const char* from,
                                       int sources, int stride, int round) {
  using Packet = WidePack<Element>;
  constexpr int kShares = kWide<Element> / kUnits, kPackets = 32 / kShares, kBatch = 8;
  const int lane = threadIdx.x % 32, share = lane / kPackets;
  const mailbox::Delivery own{stage + share * stride, from + share * stride, kShares * stride,
                              ceil_div(sources - share, kShares)};
  float all[kWide<Element>] = {};
  const auto add = [&](Packet packet) {
    packet.words[0] &= ~1u;
#pragma unroll
    for (int i = 0; i < kWide<Element>; ++i) all[i] += packet[i];
  };
  if constexpr (stages_sums(kUnits)) {
    own.start();
    own.finish(round, false);
#pragma unroll 1
    for (int first = 0; first < own.count; first += 4) {
      Packet packets[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < own.count)
          packets[i] = ptx::load_shared<Packet>(own.to + (first + i) * own.stride);
      }
#pragma unroll
      for (const Packet& packet : packets) add(packet);
    }
  } else {
#pragma unroll 1
    for (int first = 0; first < own.count; first += kBatch) {
      Packet packets[kBatch];
      mailbox::collect(packets, own.from + first * own.stride, own.stride, own.count - first,
                       round);
#pragma unroll
      for (const Packet& packet : packets) add(packet);
    }
  }
#pragma unroll
  for (int half = kWide<Element> / 2; half >= kUnits; half /= 2) {
    const bool upper = share & half / kUnits;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      all[i] =
          (upper ? all[half + i] : all[i]) +
          __shfl_xor_sync(ptx::kAllLanes, upper ? all[i] : all[half + i], half / kUnits * kPackets);
    }
  }
#pragma unroll
  for (int u = 0; u < kUnits; ++u)
    total[u] = __shfl_sync(ptx::kAllLanes, all[u], lane % kShares * kPackets + lane / kShares);
}

template <class Math, class Cell, int kUnits, Home kHome>
__device__ void run_cells(const Team<true, kHome>& team, const ThreadCoords& coords, int steps) {
  using Element = typename Math::Element;
  constexpr bool kGrid = kHome == Home::kGrid;
  // These steps are long enough to wait for a load, and have no registers to spare.
  constexpr bool kFetchesLate = kUnits == 4;
  const Problem& p = team.problem;
  const Plan& plan = team.plan;
  auto strand = coords.strand<BackwardStrand<Math, Cell, kUnits>>(team);
  const int operand =
      ptx::kept(team.shared + team.operand(coords.tile) + coords.row * plan.operand_stride +
                coords.unit * Cell::kGates * int(sizeof(Element)));
  // In a grid a lane reads one of its warp's packets, though not the one with its own strand.
  constexpr int kStrandBytes = kUnits * sizeof(Element);
  const int packet = coords.warp * 32 * kStrandBytes + threadIdx.x % (2 * kStrandBytes) * 16;
  const int sums = ptx::kept(team.shared + team.sums(coords.tile) +
                             (kGrid ? packet : coords.thread * kStrandBytes));
  const bool reads = packet < plan.sums_stride;

  const auto receive = [&](int round) {
    const int sources = plan.blocks * plan.slices;
    float product[kUnits] = {};
    if constexpr (kGrid) {
      const char* from =
          ptx::settled(team.mailbox(coords.tile, round) + team.rank * plan.sums_bytes + packet);
      team.take_sums(coords.tile);
      collect_sources<Element>(product, sums, from, reads ? sources : 0, plan.sums_stride, round);
    } else {
      const uint32_t from = sums + team.sums_copy(round);
      const auto add = [&](auto count) {
        kHome == Home::kCluster ? team.await_crossing(coords.tile, round)
                                : team.take_sums(coords.tile);
        add_up<Element, kUnits, decltype(count)::value>(product, from, plan.sums_stride);
      };
      if constexpr (kHome == Home::kCluster) {
        if (coords.leads())
          ptx::mbarrier_arrive_expect_tx(team.byte_barrier(coords.tile, round),
                                         sources * plan.sums_stride);
        with_count<4, 8, 12, 16>(sources, add);
      } else {
        with_count<1, 2, 4, 8>(sources, add);
      }
    }
    strand.absorb(product);
  };

  const uint32_t both = 2 * operand + team.operand_copy(1);
  uint32_t copy = operand;
  const auto backward_step = [&](int round, const auto& ready) {
    const auto out = strand.backward_step(p, steps - 1 - round, ready);
    float sides[kUnits * Cell::kGates];
#pragma unroll
    for (int i = 0; i < kUnits * Cell::kGates; ++i)
      sides[i] = out.hidden_side(i / Cell::kGates, i % Cell::kGates);
    if (coords.taken) ptx::store_shared(copy, as_operand<Math>(sides));
    if (round < steps) team.give_operand(coords.tile);
    copy = both - copy;
    return out;
  };

  strand.start(p);
  const auto last = strand.fetch(p, max(steps - 1, 0));
  auto next = strand.fetch(p, max(steps - 2, 0));
  for (int step = max(steps - kPrefetchSteps, 0); step < steps - 2; ++step)
    strand.prefetch(p, step);
  auto out = backward_step(0, strand.prepare(p, last));
  // The loop ends where the product takes over, so the compiler can put nothing else before that.
#pragma unroll 1
  for (int round = 0; round < steps; ++round) {
    const int step = steps - 1 - round;
    strand.store(p, step, out);
    if constexpr (kFetchesLate) next = strand.fetch(p, max(step - 1, 0));
    const auto ready = strand.prepare(p, next);
    if constexpr (!kFetchesLate) next = strand.fetch(p, max(step - 2, 0));
    strand.prefetch(p, max(step - kPrefetchSteps, 0));
    receive(round);
    out = backward_step(round + 1, ready);
  }
  strand.finish(p);
  strand.store_bias_gradient(p);
  for (int step = steps; step < p.steps; ++step) strand.pad(p, step);
}

}  // namespace seqops::rnn

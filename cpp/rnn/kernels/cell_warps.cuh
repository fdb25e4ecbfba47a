// The cell warps of a persistent kernel. Each belongs to one tile and holds its state. Once a warp
// has passed on the next operand, it does its global traffic while the GEMM runs.
#pragma once

#include "rnn/kernels/mailbox.cuh"
#include "rnn/kernels/pack_weights.cuh"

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
    taken = cell_thread % plan.tile_threads < plan.rows * plan.units / plan.units_per_thread;
    thread = taken ? cell_thread % plan.tile_threads : 0;
    const int per_piece = plan.piece_bytes / element_bytes / plan.units_per_thread;
    row = thread / per_piece % plan.rows;
    unit =
        (thread / per_piece / plan.rows * per_piece + thread % per_piece) * plan.units_per_thread;
  }

  __device__ bool leads() const { return taken && thread == 0; }

  template <class Units, class BlockGroup>
  __device__ Units own(const BlockGroup& group) const {
    return Units(group.problem, group.layer, group.first_row + tile * group.plan.rows + row,
                 group.rank * group.plan.units + unit, taken);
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

template <class Math, class Cell, int kUnits, Scope kScope>
__device__ void run_cells(const BlockGroup<false, kScope>& group, const ThreadCoords& coords,
                          int steps) {
  using Element = typename Math::Element;
  constexpr int kLanes = kWide<Element> / kUnits, kSums = kUnits * Cell::kGates;
  constexpr int kVector = sums_per_read(kUnits, Cell::kGates);
  const Problem& p = group.problem;
  const Plan& plan = group.plan;
  auto own = coords.own<ForwardUnits<Math, Cell, kUnits>>(group);
  const int place =
      group.place_in_h(coords.row, (group.rank * plan.units + coords.unit) * int(sizeof(Element)));
  const int offset =
      ptx::kept((kScope == Scope::kGrid ? 0 : group.shared + group.operand(coords.tile)) +
                (kScope == Scope::kBlock ? place : place & ~15));
  const int sums = ptx::kept(group.shared + group.sums(coords.tile) +
                             coords.row * plan.sums_stride + coords.unit / kUnits * kVector * 4);
  // The lanes of a packet share out its receivers, and each block starts with different ones.
  const int lane = threadIdx.x % kLanes, shift = group.rank & ((plan.blocks & -plan.blocks) - 1);
  const int receivers = ptx::kept(coords.taken ? plan.blocks - lane : 0),
            receiver = ptx::kept(lane ^ shift);

  const auto expect = [&](int round) {
    if (kScope == Scope::kCluster && coords.leads() && round < steps) {
      ptx::mbarrier_arrive_expect_tx(group.byte_barrier(coords.tile, round),
                                     plan.rows * plan.blocks * plan.units * sizeof(Element));
    }
  };
  // A cluster's two copies take turns. From the round's number, the compiler would work out their
  // addresses only once h is ready.
  const uint32_t both = 2 * offset + group.operand_copy(1);
  uint32_t copy = offset, barrier = ptx::kept(group.byte_barrier(coords.tile, 0));
  const auto publish = [&](int round) {
    const bool wanted = round < steps;
    float h[kUnits];
    own.read_h(h);
    if constexpr (kScope == Scope::kBlock) {
      if (coords.taken) ptx::store_shared(offset, as_operand<Math>(h));
      if (wanted) group.give_operand(coords.tile);
    } else if constexpr (kScope == Scope::kCluster) {
      const auto packet = pool(as_operand<Math>(h));
#pragma unroll
      for (int i = 0; i < kMaxCluster; i += kLanes) {
        if (!wanted || i >= receivers) break;
        const int rank = receiver ^ i;
        ptx::st_async(ptx::mapa(copy, rank), packet.words, ptx::mapa(barrier, rank));
      }
      copy = both - copy, barrier ^= group.barrier_offset(0, 1);
    } else {
      const bool first = lane == 0;
      if (first) h[0] = mailbox::spare_a_bit<Element>(h[0]);
      const auto packet = pool(as_operand<Math>(h));
      if (wanted && coords.taken && first)
        mailbox::post(group.mailbox(coords.tile, round) + offset, packet, round);
      if (wanted) group.give_operand(coords.tile);
    }
  };
  const auto receive = [&](auto splits, float* product, int round) {
    const uint32_t from = sums + group.sums_copy(round);
    group.take_sums(coords.tile);
#pragma unroll
    for (int i = 0; i < kSums; i += kVector) {
      add_up<float, kVector, decltype(splits)::value>(
          product + i, from + i * (plan.units / kUnits * 4), plan.rows * plan.sums_stride);
    }
  };

  own.start(p);
  auto next = own.fetch(p, 0);
  for (int step = 1; step < min(kPrefetchSteps, steps); ++step) own.prefetch(p, step);
  expect(0);
  publish(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto in = next;
    next = own.fetch(p, min(step + 1, steps - 1));
    own.prefetch(p, min(step + kPrefetchSteps, steps - 1));
    expect(step + 1);

    float product[kSums];
    with_count<1, 2, 4, 8>(plan.splits, [&](auto count) { receive(count, product, step); });
    const auto out = own.advance(p, step, in, product);
    publish(step + 1);
    own.store(p, step, out);
  }
  own.finish(p);
  for (int step = steps; step < p.steps; ++step) own.pad(p, step);
}

// Adds up each thread's sums from a mailbox. Neighbouring lanes read neighbouring packets, lanes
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

template <class Math, class Cell, int kUnits, Scope kScope>
__device__ void run_cells(const BlockGroup<true, kScope>& group, const ThreadCoords& coords,
                          int steps) {
  using Element = typename Math::Element;
  constexpr bool kGrid = kScope == Scope::kGrid;
  // These steps are long enough to wait for a load, and have no registers to spare.
  constexpr bool kFetchesLate = kUnits == 4;
  const Problem& p = group.problem;
  const Plan& plan = group.plan;
  auto own = coords.own<BackwardUnits<Math, Cell, kUnits>>(group);
  const int operand =
      ptx::kept(group.shared + group.operand(coords.tile) + coords.row * plan.operand_stride +
                coords.unit * Cell::kGates * int(sizeof(Element)));
  // In a grid a lane reads one of its warp's packets, though not the one with its own units.
  constexpr int kThreadBytes = kUnits * sizeof(Element);
  const int packet = coords.warp * 32 * kThreadBytes + threadIdx.x % (2 * kThreadBytes) * 16;
  const int sums = ptx::kept(group.shared + group.sums(coords.tile) +
                             (kGrid ? packet : coords.thread * kThreadBytes));
  const bool reads = packet < plan.sums_stride;

  const auto receive = [&](int round) {
    const int sources = plan.blocks * plan.splits;
    float product[kUnits] = {};
    if constexpr (kGrid) {
      const char* from =
          ptx::settled(group.mailbox(coords.tile, round) + group.rank * plan.sums_bytes + packet);
      group.take_sums(coords.tile);
      collect_sources<Element>(product, sums, from, reads ? sources : 0, plan.sums_stride, round);
    } else {
      const uint32_t from = sums + group.sums_copy(round);
      const auto add = [&](auto count) {
        kScope == Scope::kCluster ? group.await_crossing(coords.tile, round)
                                  : group.take_sums(coords.tile);
        add_up<Element, kUnits, decltype(count)::value>(product, from, plan.sums_stride);
      };
      if constexpr (kScope == Scope::kCluster) {
        if (coords.leads())
          ptx::mbarrier_arrive_expect_tx(group.byte_barrier(coords.tile, round),
                                         sources * plan.sums_stride);
        with_count<4, 8, 12, 16>(sources, add);
      } else {
        with_count<1, 2, 4, 8>(sources, add);
      }
    }
    own.absorb(product);
  };

  const uint32_t both = 2 * operand + group.operand_copy(1);
  uint32_t copy = operand;
  const auto backward_step = [&](int round, const auto& ready) {
    const auto out = own.backward_step(p, steps - 1 - round, ready);
    float sides[kUnits * Cell::kGates];
#pragma unroll
    for (int i = 0; i < kUnits * Cell::kGates; ++i)
      sides[i] = out.hidden_side(i / Cell::kGates, i % Cell::kGates);
    if (coords.taken) ptx::store_shared(copy, as_operand<Math>(sides));
    if (round < steps) group.give_operand(coords.tile);
    copy = both - copy;
    return out;
  };

  own.start(p);
  const auto last = own.fetch(p, max(steps - 1, 0));
  auto next = own.fetch(p, max(steps - 2, 0));
  for (int step = max(steps - kPrefetchSteps, 0); step < steps - 2; ++step) own.prefetch(p, step);
  auto out = backward_step(0, own.prepare(p, last));
  // The loop ends where the GEMM takes over, so the compiler can put nothing else before that.
#pragma unroll 1
  for (int round = 0; round < steps; ++round) {
    const int step = steps - 1 - round;
    own.store(p, step, out);
    if constexpr (kFetchesLate) next = own.fetch(p, max(step - 1, 0));
    const auto ready = own.prepare(p, next);
    if constexpr (!kFetchesLate) next = own.fetch(p, max(step - 2, 0));
    own.prefetch(p, max(step - kPrefetchSteps, 0));
    receive(round);
    out = backward_step(round + 1, ready);
  }
  own.finish(p);
  own.store_bias_gradient(p);
  for (int step = steps; step < p.steps; ++step) own.pad(p, step);
}

}  // namespace seqops::rnn

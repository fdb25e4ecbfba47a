// Both channels within one block: stores to shared memory, and a named barrier.
#pragma once

#include "rnn/kernels/block_group.cuh"
#include "rnn/kernels/pack_weights.cuh"

namespace seqops::rnn {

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

// Where a run of a GEMM thread's sums goes, counted from its row. Negative is nowhere.
struct SumTarget {
  int offset;
  uint32_t block;  // the address of the receiver's shared memory, in a cluster
};

template <class Group>
struct BlockExchange {
  static constexpr KernelPlan kPlan = Group::kPlan;
  using Coords = ThreadCoords<Group>;
  using GemmTurn = Turn<kPlan.tiles>;

  // A cell thread's part of the operand starts at byte `at` of its row.
  class OperandSender {
   public:
    __device__ OperandSender(const Group& group, const Coords& coords, int at)
        : coords_(coords),
          to_(ptx::kept(group.shared + Group::operand(coords.tile) +
                        Group::place_in_operand(coords.row, at))),
          both_(2 * to_ + Group::operand_copy(1)) {}

    // Comes before a round's `send`, while the thread has time to spare.
    __device__ void announce(int) const {}

    // Rounds come in order. After the last step, no GEMM is `wanted`.
    template <int kCount>
    __device__ void send(float (&values)[kCount], int, bool wanted) {
      if (coords_.taken) ptx::store_shared(to_, as_operand<typename Group::Math>(values));
      if (wanted) Group::give_operand(coords_.tile);
      if (kPlan.scope != Scope::kBlock) to_ = both_ - to_;
    }

   private:
    const Coords& coords_;
    uint32_t to_;
    const uint32_t both_;  // the sum of the two copies' addresses
  };

  // A GEMM thread reads 16 bytes of each chunk of `row`, from byte `at` on.
  class OperandReceiver {
   public:
    __device__ OperandReceiver(const Group& group, int, int row, int at)
        : first_(ptx::kept(group.shared + Group::place_in_operand(row, at))) {}

    __device__ uint32_t address(GemmTurn turn) const {
      return first_ + Group::operand(turn.tile) + Group::operand_copy(turn.round);
    }
    __device__ void wait(GemmTurn turn) const { Group::take_operand(turn.tile); }
    __device__ static uint4 load(uint32_t address) { return ptx::load_shared<uint4>(address); }
    __device__ void finish() const {}

   private:
    const uint32_t first_;
  };

  struct SumSender {
    const Group& group;

    // `offset` counts within the sums of the block `rank`.
    __device__ SumTarget target(int, int offset) const { return {offset, 0}; }
    __device__ uint32_t buffer(GemmTurn turn) const {
      return group.shared + Group::sums(turn.tile) + Group::sums_copy(turn.round);
    }
    template <class Sum, int kCount>
    __device__ static void send(float (&sums)[kCount], uint32_t row, SumTarget target, GemmTurn,
                                bool real) {
      const auto packed = Pack<Sum, kCount>::of(sums);
      if (real) ptx::store_shared(row + target.offset, packed);
    }
    __device__ static void commit(GemmTurn turn) { Group::give_sums(turn.tile); }
  };

  // Forward, a cell thread gets a float for each of its gates from each split. Backward it gets an
  // element for each of its units from each split of each block.
  class SumReceiver {
    static constexpr int kUnits = kPlan.units_per_thread, kGates = Group::Cell::kGates;
    static constexpr int kVector = sums_per_read(kUnits, kGates);

   public:
    __device__ SumReceiver(const Group& group, const Coords& coords)
        : tile_(coords.tile),
          first_(ptx::kept(group.shared + Group::sums(coords.tile) +
                           (Group::kBackward ? coords.thread * kUnits * Group::kSize
                                             : coords.row * kPlan.sums_stride +
                                                   coords.unit / kUnits * kVector * 4))) {}

    __device__ void receive(float* totals, int round) const {
      receive_after([&] { Group::take_sums(tile_); }, totals, round);
    }

   protected:
    template <class Wait>
    __device__ void receive_after(Wait wait, float* totals, int round) const {
      const uint32_t from = first_ + Group::sums_copy(round);
      wait();
      if constexpr (Group::kBackward) {
        add_up<typename Group::Element, kUnits, kPlan.blocks * kPlan.splits>(totals, from,
                                                                             kPlan.sums_stride);
      } else {
#pragma unroll
        for (int i = 0; i < kUnits * kGates; i += kVector) {
          add_up<float, kVector, kPlan.splits>(totals + i, from + i * (kPlan.units / kUnits * 4),
                                               kPlan.rows * kPlan.sums_stride);
        }
      }
    }

   private:
    const int tile_;
    const uint32_t first_;
  };
};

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

}  // namespace seqops::rnn

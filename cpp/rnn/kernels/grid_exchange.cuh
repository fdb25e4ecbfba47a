// The crossing channel in a grid, through mailboxes in L2. block_exchange.cuh describes the
// methods.
//
// A receiver also waits on the channel's named barrier, so that it polls only once its own block's
// part is on the way. The other parts come at about the same time, and polling sooner would hold
// them up.
#pragma once

#include "rnn/kernels/block_exchange.cuh"
#include "rnn/kernels/mailbox.cuh"

namespace seqops::rnn {

template <class Group>
struct GridExchange {
  static constexpr KernelPlan kPlan = Group::kPlan;
  using Element = typename Group::Element;
  using Packet = WidePack<Element>;
  using Coords = ThreadCoords<Group>;
  using GemmTurn = Turn<kPlan.tiles>;
  // How many cell threads have the units of one packet.
  static constexpr int kLanes = kWide<Element> / kPlan.units_per_thread;

  __device__ static uint32_t mailbox_offset(int tile, int round) {
    return (2 * tile + (round & 1)) * kPlan.mailbox_bytes;
  }
  __device__ static char* mailbox_of(const Group& group, int tile, int round) {
    return group.mailboxes + mailbox_offset(tile, round);
  }

  // h lies in the order of the lanes that read it, so that they ask L2 for whole lines.
  __device__ static int place_of_h(int row, uint32_t at) {
    return (at / kChunkBytes * kTileRows + column_of(row)) * kChunkBytes + at % kChunkBytes;
  }

  class OperandSender {
   public:
    __device__ OperandSender(const Group& group, const Coords& coords, int at)
        : group_(group), coords_(coords), offset_(ptx::kept(place_of_h(coords.row, at) & ~15)) {}

    __device__ void announce(int) const {}

    __device__ void send(float (&h)[kPlan.units_per_thread], int round, bool wanted) const {
      const bool first = threadIdx.x % kLanes == 0;
      if (first) h[0] = mailbox::spare_a_bit<Element>(h[0]);
      const Packet packet = pool(as_operand<typename Group::Math>(h));
      if (wanted && coords_.taken && first)
        mailbox::post(mailbox_of(group_, coords_.tile, round) + offset_, packet, round);
      if (wanted) Group::give_operand(coords_.tile);
    }

   private:
    const Group& group_;
    const Coords& coords_;
    const int offset_;
  };

  // Each lane brings just the packets that it will multiply into shared memory, so no barrier is
  // needed. The two copies there serve all tiles, turn by turn.
  class OperandReceiver {
    static constexpr int kRowBytes = kPlan.blocks * kPlan.units * Group::kSize;
    static constexpr bool kPadded = kPlan.splits * kPlan.chunks * kChunkBytes > kRowBytes;
    using Delivery = mailbox::Delivery<kPlan.chunks, Group::kChunkStride>;

   public:
    __device__ OperandReceiver(const Group& group, int warp, int row, int at)
        : group_(group),
          first_(ptx::kept(group.shared + Group::operand(0) +
                           warp * kPlan.chunks * Group::kChunkStride + 16 * (threadIdx.x % 32))),
          posted_(ptx::kept(place_of_h(row, at))),
          packets_(kPadded
                       ? ptx::kept(min(ceil_div(max(kRowBytes - at, 0), kChunkBytes), kPlan.chunks))
                       : kPlan.chunks) {}

    __device__ uint32_t address(GemmTurn turn) const {
      return first_ + Group::operand_copy(turn.index);
    }

    __device__ void wait(GemmTurn turn) const {
      constexpr bool kAhead = prefetches_h(kPlan.tiles);
      const Delivery h = delivery(turn);
      Group::take_operand(turn.tile);
      if constexpr (kArchitecture.has_atomic_cp_async()) {
        if (!kAhead || turn.index == 0) h.start();
        if (kAhead) delivery(turn.next()).start();
        h.template finish<kAhead>(turn.round);
      } else {
        h.through_registers(turn.round);
      }
      __syncwarp();
    }

    __device__ static uint4 load(uint32_t address) {
      uint4 packet = ptx::load_shared<uint4>(address);
      packet.x &= ~mailbox::kTag;
      return packet;
    }

    __device__ void finish() const { ptx::cp_async_wait_group<0>(); }

   private:
    __device__ Delivery delivery(GemmTurn turn) const {
      return {address(turn), ptx::settled(mailbox_of(group_, turn.tile, turn.round) + posted_),
              packets_};
    }

    const Group& group_;
    const uint32_t first_;
    const int posted_, packets_;  // the lane's first packet in a mailbox, and how many it has
  };

  struct SumSender {
    const Group& group;

    __device__ SumTarget target(int rank, int offset) const {
      return {rank * kPlan.sums_bytes + offset, 0};
    }
    __device__ uint32_t buffer(GemmTurn turn) const {
      return mailbox_offset(turn.tile, turn.round);
    }
    template <class Sum, int kCount>
    __device__ void send(float (&sums)[kCount], uint32_t row, SumTarget target, GemmTurn turn,
                         bool real) const {
      sums[0] = mailbox::spare_a_bit<Sum>(sums[0]);
      const Packet packet = Packet::of(sums);
      // Adding the offsets in 32 bits first saves a register for each target.
      if (real) mailbox::post(group.mailboxes + (row + target.offset), packet, turn.round);
    }
    __device__ static void commit(GemmTurn turn) { Group::give_sums(turn.tile); }
  };

  // Neighbouring lanes read neighbouring packets of the warp's, lanes further apart share out the
  // sources, and in the end they swap what they have.
  class SumReceiver {
    static constexpr int kUnits = kPlan.units_per_thread, kPackets = 32 / kLanes;
    static constexpr int kSources = kPlan.blocks * kPlan.splits, kMost = ceil_div(kSources, kLanes);
    static constexpr int kStride = kLanes * kPlan.sums_stride;

   public:
    __device__ SumReceiver(const Group& group, const Coords& coords)
        : group_(group), tile_(coords.tile) {
      const int packet = (coords.warp * kPackets + threadIdx.x % kPackets) * 16;
      const int first = packet + share() * kPlan.sums_stride;
      count_ = ptx::kept(packet < kPlan.sums_stride ? ceil_div(kSources - share(), kLanes) : 0);
      posted_ = ptx::kept(group.rank * kPlan.sums_bytes + first);
      stage_ = ptx::kept(group.shared + Group::sums(coords.tile) + first);
    }

    __device__ void receive(float* totals, int round) const {
      const char* from = ptx::settled(mailbox_of(group_, tile_, round) + posted_);
      Group::take_sums(tile_);
      float sums[kWide<Element>] = {};
      const auto add = [&](Packet packet) {
        packet.words[0] &= ~mailbox::kTag;
#pragma unroll
        for (int i = 0; i < kWide<Element>; ++i) sums[i] += packet[i];
      };
      kPlan.sums_copies ? each_staged(from, round, add) : each_polled(from, round, add);
      swap_shares(totals, sums);
    }

   private:
    __device__ static int share() { return threadIdx.x % 32 / kPackets; }

    template <class Add>
    __device__ void each_staged(const char* from, int round, Add add) const {
      constexpr int kBatch = std::min(kMost, 4);
      const mailbox::Delivery<kMost, kStride> own{stage_, from, count_};
      own.start();
      own.template finish<false>(round);
#pragma unroll 1
      for (int first = 0; first < kMost; first += kBatch) {
        Packet packets[kBatch] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < count_)
            packets[i] = ptx::load_shared<Packet>(stage_ + (first + i) * kStride);
        }
#pragma unroll
        for (const Packet& packet : packets) add(packet);
      }
    }

    template <class Add>
    __device__ void each_polled(const char* from, int round, Add add) const {
      constexpr int kBatch = ceil_div(kMost, ceil_div(kMost, 8));
#pragma unroll 1
      for (int first = 0; first < kMost; first += kBatch) {
        Packet packets[kBatch];
        mailbox::collect(packets, from + first * kStride, kStride, count_ - first, round);
#pragma unroll
        for (const Packet& packet : packets) add(packet);
      }
    }

    __device__ static void swap_shares(float* totals, float (&sums)[kWide<Element>]) {
#pragma unroll
      for (int half = kWide<Element> / 2; half >= kUnits; half /= 2) {
        const bool upper = share() & half / kUnits;
#pragma unroll
        for (int i = 0; i < half; ++i) {
          sums[i] = (upper ? sums[half + i] : sums[i]) +
                    __shfl_xor_sync(ptx::kAllLanes, upper ? sums[i] : sums[half + i],
                                    half / kUnits * kPackets);
        }
      }
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int u = 0; u < kUnits; ++u)
        totals[u] = __shfl_sync(ptx::kAllLanes, sums[u], lane % kLanes * kPackets + lane / kLanes);
    }

    const Group& group_;
    const int tile_;
    int count_, posted_;  // how many packets the lane reads, and where the first lies in a mailbox
    uint32_t stage_;
  };
};

}  // namespace seqops::rnn

// The crossing channel in a cluster. Senders store straight into the receivers' shared memory with
// st.async, and each receiver counts the bytes on one mbarrier per tile and copy.
// block_exchange.cuh describes the methods.
#pragma once

#include "rnn/kernels/block_exchange.cuh"

namespace seqops::rnn {

template <class Group>
struct ClusterExchange {
  static constexpr KernelPlan kPlan = Group::kPlan;
  using Local = BlockExchange<Group>;
  using Coords = ThreadCoords<Group>;
  using GemmTurn = Turn<kPlan.tiles>;

  __device__ static int barrier(int tile, int round) { return 16 * tile + 8 * (round & 1); }

  // The whole block calls this, and then synchronises the cluster.
  __device__ static void set_up(const Group& group) {
    if (threadIdx.x < 2 * kPlan.tiles)
      ptx::mbarrier_init(group.shared + barrier(threadIdx.x / 2, threadIdx.x), 1);
  }

  __device__ static void await_bytes(const Group& group, int tile, int round) {
    ptx::mbarrier_wait_cluster(group.shared + barrier(tile, round), round >> 1 & 1);
  }

  // Neighbouring lanes pool their h into a packet of 16 bytes, and share out its receivers.
  class OperandSender {
    static constexpr int kLanes = kWide<typename Group::Element> / kPlan.units_per_thread;

   public:
    __device__ OperandSender(const Group& group, const Coords& coords, int at)
        : group_(group), coords_(coords) {
      // Each block starts with different receivers.
      const int lane = threadIdx.x % kLanes,
                shift = group.rank & ((kPlan.blocks & -kPlan.blocks) - 1);
      receivers_ = ptx::kept(coords.taken ? kPlan.blocks - lane : 0),
      receiver_ = ptx::kept(lane ^ shift);
      to_ = ptx::kept(group.shared + Group::operand(coords.tile) +
                      (Group::place_in_operand(coords.row, at) & ~15));
      both_ = 2 * to_ + Group::operand_copy(1);
      barrier_ = ptx::kept(group.shared + barrier(coords.tile, 0));
    }

    __device__ void announce(int round) const {
      if (coords_.leads()) {
        ptx::mbarrier_arrive_expect_tx(group_.shared + barrier(coords_.tile, round),
                                       kPlan.rows * kPlan.blocks * kPlan.units * Group::kSize);
      }
    }

    __device__ void send(float (&h)[kPlan.units_per_thread], int, bool wanted) {
      const auto packet = pool(as_operand<typename Group::Math>(h));
      // ptxas turns any test around an st.async into a branch. So one test covers all receivers but
      // the last, which some lanes may lack.
      if (wanted && receivers_ > 0) {
#pragma unroll
        for (int i = 0; i < kPlan.blocks; i += kLanes) {
          const int rank = receiver_ ^ i;
          if (i == 0 || i + kLanes <= kPlan.blocks || i < receivers_)
            ptx::st_async(ptx::mapa(to_, rank), packet.words, ptx::mapa(barrier_, rank));
        }
      }
      // From the round's number, the compiler would work out these addresses only once h is ready.
      to_ = both_ - to_, barrier_ ^= barrier(0, 1);
    }

   private:
    const Group& group_;
    const Coords& coords_;
    int receivers_, receiver_;
    uint32_t to_, both_, barrier_;
  };

  struct OperandReceiver : Local::OperandReceiver {
    const Group& group;

    __device__ OperandReceiver(const Group& group, int warp, int row, int at)
        : Local::OperandReceiver(group, warp, row, at), group(group) {}
    __device__ void wait(GemmTurn turn) const { await_bytes(group, turn.tile, turn.round); }
  };

  struct SumSender {
    const Group& group;

    __device__ SumTarget target(int rank, int offset) const {
      return {offset, ptx::mapa(group.shared, rank)};
    }
    __device__ uint32_t buffer(GemmTurn turn) const {
      return Group::sums(turn.tile) + Group::sums_copy(turn.round);
    }
    template <class Sum, int kCount>
    __device__ static void send(float (&sums)[kCount], uint32_t row, SumTarget target,
                                GemmTurn turn, bool real) {
      const auto packed = Pack<Sum, kCount>::of(sums);
      if (real)
        ptx::st_async(target.block + (row + target.offset), packed.words,
                      target.block + barrier(turn.tile, turn.round));
    }
    __device__ static void commit(GemmTurn) {}
  };

  struct SumReceiver : Local::SumReceiver {
    const Group& group;
    const Coords& coords;

    __device__ SumReceiver(const Group& group, const Coords& coords)
        : Local::SumReceiver(group, coords), group(group), coords(coords) {}

    __device__ void receive(float* totals, int round) const {
      if (coords.leads())
        ptx::mbarrier_arrive_expect_tx(group.shared + barrier(coords.tile, round),
                                       kPlan.sums_bytes);
      this->receive_after([&] { await_bytes(group, coords.tile, round); }, totals, round);
    }
  };
};

}  // namespace seqops::rnn

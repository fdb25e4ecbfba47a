// Sums up to four values over all units of a row, for every cell thread of a persistent kernel.
//
// Each run of lanes adds up its units with shuffles, and gives the packet to every block: through
// shared memory, or in a grid through a mailbox. Every thread then adds up all the row's packets,
// in one order, so that all get the same bits. As in the other channels, two copies are enough.
#pragma once

#include "rnn/kernels/block_group.cuh"
#include "rnn/kernels/mailbox.cuh"
#include "scan/kernels/arguments.h"

namespace seqops::scan {

template <class Group>
class Totals {
  using Scope = rnn::Scope;
  using Packet = WidePack<float>;
  static constexpr rnn::KernelPlan kPlan = Group::kPlan;
  static constexpr TotalsPlan kTotals{kPlan, Group::kSize};
  static constexpr int kRunUnits = kPlan.run_bytes / Group::kSize;
  static constexpr int kRunLanes = kRunUnits / kPlan.units_per_thread;

  // How many lanes share out the reading. A shuffle takes as long as a few loads from shared
  // memory.
  static constexpr int readers() {
    int count = 1;
    const int each = kPlan.scope == Scope::kGrid ? 1 : 4;
    while (count < kRunLanes && count * each < kTotals.packets) count *= 2;
    return count;
  }
  static constexpr int kReaders = readers(), kEach = ceil_div(kTotals.packets, kReaders);

  __device__ static uint32_t barrier(uint32_t shared, int tile, int round) {
    return shared + Group::kTotalsStart + 16 * tile + 8 * (round & 1);
  }

 public:
  // The whole block calls this before it first synchronises.
  __device__ static void set_up() {
    if constexpr (kPlan.scope == Scope::kCluster) {
      const uint32_t shared = ptx::shared_address(rnn::persistent_shared);
      if (threadIdx.x < 2 * kPlan.tiles)
        ptx::mbarrier_init(barrier(shared, threadIdx.x / 2, threadIdx.x), 1);
    }
  }

  __device__ Totals(const Group& group, const rnn::ThreadCoords<Group>& coords, char* mailboxes)
      : group_(group),
        coords_(coords),
        mailboxes_(mailboxes + blockIdx.x / kPlan.blocks * (2 * kPlan.tiles * kTotals.bytes)),
        row_(ptx::kept(2 * coords.tile * kTotals.bytes +
                       row_to_read(coords) * kTotals.packets * kVectorBytes)),
        own_(ptx::kept((group.rank * kTotals.runs + coords.unit / kRunUnits) * kVectorBytes)) {}

  // Takes the sums of the thread's own units.
  template <int kCount>
  __device__ void send(float (&values)[4], int round, bool wanted) const {
    if (!wanted) return;
    add_lanes<kCount, kRunLanes>(values);
    const Packet packet = Packet::of(values);
    const int lane = threadIdx.x % kRunLanes;
    if constexpr (kPlan.scope == Scope::kGrid) {
      if (coords_.taken && lane == 0)
        rnn::mailbox::post(mailboxes_ + (row(round) + own_), packet, round);
    } else if constexpr (kPlan.scope == Scope::kCluster) {
      const uint32_t own_barrier = barrier(group_.shared, coords_.tile, round);
#pragma unroll
      for (int first = 0; first < kPlan.blocks; first += kRunLanes) {
        if (!coords_.taken || first + lane >= kPlan.blocks) break;
        ptx::st_async(ptx::mapa(in_shared(round) + own_, first + lane), packet.words,
                      ptx::mapa(own_barrier, first + lane));
      }
      if (coords_.leads()) ptx::mbarrier_arrive_expect_tx(own_barrier, kTotals.bytes);
    } else {
      if (coords_.taken && lane == 0) ptx::store_shared(in_shared(round) + own_, packet);
    }
  }

  template <int kCount>
  __device__ void receive(float (&values)[4], int round) const {
    constexpr int kBatch = std::min(kEach, 4), kStride = kReaders * kVectorBytes;
    const int reader = threadIdx.x % kReaders;
    const int count =
        kTotals.packets % kReaders ? ceil_div(kTotals.packets - reader, kReaders) : kEach;
    if constexpr (kPlan.scope == Scope::kCluster)
      ptx::mbarrier_wait_cluster(barrier(group_.shared, coords_.tile, round), round >> 1 & 1);
    if constexpr (kPlan.scope == Scope::kBlock) {
      kPlan.tile_threads == 32 ? __syncwarp()
                               : ptx::bar_sync(rnn::kMaxTiles - coords_.tile, kPlan.tile_threads);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0.f;
#pragma unroll 1
    for (int first = 0; first < kEach; first += kBatch) {
      const int at = reader * kVectorBytes + first * kStride;
      Packet packets[kBatch] = {};
      if constexpr (kPlan.scope == Scope::kGrid)
        rnn::mailbox::collect(packets, mailboxes_ + (row(round) + at), kStride, count - first,
                              round);
#pragma unroll
      for (int p = 0; p < kBatch; ++p) {
        if constexpr (kPlan.scope == Scope::kGrid) {
          packets[p].words[0] &= ~rnn::mailbox::kTag;
        } else if (first + p < count) {
          packets[p] = ptx::load_shared<Packet>(in_shared(round) + at + p * kStride);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch * kCount; ++i)
        values[i % kCount] += packets[i / kCount][i % kCount];
    }
    add_lanes<kCount, kReaders>(values);
    __syncwarp();  // or one lane could send the next round while another still reads
  }

 private:
  // In a grid, a row waits only for the warps that post to it, and may leave any other reader two
  // rounds behind, to poll for ever. So lanes that are left over read a row of their own warp's.
  __device__ static int row_to_read(const rnn::ThreadCoords<Group>& coords) {
    const int first = ptx::uniform(coords.row);
    return coords.taken ? coords.row : first;
  }

  template <int kCount, int kLanes>
  __device__ static void add_lanes(float (&values)[4]) {
#pragma unroll
    for (int apart = 1; apart < kLanes; apart *= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] += __shfl_xor_sync(ptx::kAllLanes, values[i], apart);
    }
  }

  __device__ int row(int round) const { return row_ + (round & 1) * kTotals.bytes; }
  __device__ uint32_t in_shared(int round) const {
    return group_.shared + Group::kTotalsStart + kTotalsBarrierBytes + row(round);
  }

  const Group& group_;
  const rnn::ThreadCoords<Group>& coords_;
  char* const mailboxes_;
  const int row_, own_;  // the offsets of the row's packets, and among them of the run's
};

}  // namespace seqops::scan

// Named wrappers for TMA's copies of panels and between blocks, and mbarriers to track them.
// One thread starts each copy.
#pragma once

#include "device/ptx.cuh"
#include "device/tensor_map.h"

namespace seqops::ptx {

// Counts the panel's bytes on `barrier`.
__device__ inline void load_panel(uint32_t to, const TensorMap& map, PanelOrigin at,
                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {%2,%3,%4,%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.part), "r"(at.row), "r"(at.instance), "r"(barrier)
      : "memory");
}

__device__ inline void store_panel(const TensorMap& map, PanelOrigin at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];" ::"l"(
          &map),
      "r"(at.column), "r"(at.part), "r"(at.row), "r"(at.instance), "r"(from)
      : "memory");
}

// Waits until the thread's stores have read their panels.
__device__ inline void await_read_panels() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  random_delay();
}

// Waits until those are in global memory too.
__device__ inline void await_written_panels() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  fence_proxy_async_global();
}

// To the same place in the cluster's block `rank`, whose `barrier` counts the bytes.
__device__ inline void copy_to_block(int rank, uint32_t at, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(mapa(at, rank)),
      "r"(at), "r"(bytes), "r"(mapa(barrier, rank))
      : "memory");
}

// From global memory to the same place in each of the cluster's blocks that has a bit in `ranks`.
// Each one's `barrier` counts the bytes.
__device__ inline void multicast(uint16_t ranks, uint32_t to, const char* from, int bytes,
                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(ranks)
      : "memory");
}

// Something that happens once in each round, such as a buffer being filled. Eight mbarriers take
// turns, so a waiter may be up to seven rounds behind. The rounds just before 0 count as done.
struct Signal {
  static constexpr int kBarriers = 8, kBytes = 8 * kBarriers;
  uint32_t first;

  __device__ uint32_t barrier(uint32_t round) const { return first + round % kBarriers * 8; }
  __device__ static int parity(uint32_t round) { return round / kBarriers % 2; }

  __device__ void set_up(int arrivals) const {
    for (int round = 0; round < kBarriers; ++round) mbarrier_init(barrier(round), arrivals);
  }
  __device__ void wait(uint32_t round) const { mbarrier_wait(barrier(round), parity(round)); }
};

}  // namespace seqops::ptx

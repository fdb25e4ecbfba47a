// How the blocks of a grid pass data through L2 in one trip, with no flag or fence to wait for.
//
// Data moves in atomic packets of 16 bytes. A packet's first element gives up its lowest bit for
// a tag, which flips each time that a mailbox is used again. A reader polls until it sees the tag
// of its round. Mailboxes start as zeros, and each serves every other round.
#pragma once

#include "device/math.cuh"

namespace seqops::rnn::mailbox {

constexpr uint32_t kTag = 1;

__device__ inline uint32_t tag_of(int round) { return ~round >> 1 & 1; }

// A whole warp polls, and leaves the loop as one. If its lanes left one by one, ptxas could fail to
// bring them together again, and the warp would then count twice at its next barrier.
__device__ inline bool any_lane_lacks(uint32_t missing) {
  return __any_sync(ptx::kAllLanes, missing & kTag);
}

// Rounds `x` so that as an Element it has no need of its lowest bit.
template <class Element>
__device__ inline float spare_a_bit(float x) {
  if constexpr (sizeof(Element) == 4) return x;
  constexpr int kKept = std::is_same_v<Element, Float16> ? 9 : 6;
  const float raised =
      fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000u), 0.5f / (1 << kKept), x);
  return __uint_as_float(__float_as_uint(raised) & ~0u << (23 - kKept));
}

template <class Packet>
__device__ inline void post(char* to, Packet packet, int round) {
  packet.words[0] = packet.words[0] & ~kTag | tag_of(round);
  ptx::st_relaxed_b128(to, packet.words);
}

// Waits for the first `count` of `packets`, which lie `stride` apart. They keep their tags, and the
// others become zeros with a tag.
template <class Packet, int kMost>
__device__ inline void collect(Packet (&packets)[kMost], const char* from, int stride, int count,
                               int round) {
  const uint32_t tag = tag_of(round);
#pragma unroll
  for (int i = 0; i < kMost; ++i) packets[i] = {{tag ^ (i < count)}};
  uint32_t missing;
  do {
    missing = 0;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if ((packets[i].words[0] ^ tag) & kTag)
        ptx::ld_relaxed_b128(packets[i].words, from + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kMost; ++i) missing |= packets[i].words[0] ^ tag;
  } while (any_lane_lacks(missing));
}

// Brings `count` packets, at most kMost, into shared memory. They lie kStride apart on both sides.
template <int kMost, int kStride>
struct Delivery {
  uint32_t to;
  const char* from;
  int count;

  // `start` and `finish` need no registers, so any number of packets can be on their way at once.
  // They are only for an architecture that `has_atomic_cp_async`.
  __device__ void start() const {
    each([&](int at) { ptx::cp_async(to + at, from + at); });
    ptx::cp_async_commit_group();
  }

  // kFollowed says that one more delivery has started since.
  template <bool kFollowed>
  __device__ void finish(int round) const {
    ptx::cp_async_wait_group<kFollowed>();
    while (true) {
      uint32_t missing = 0;
      each([&](int at) { missing |= ptx::load_shared<uint32_t>(to + at) ^ tag_of(round); });
      if (!any_lane_lacks(missing)) return;
      if (missing & kTag) start();
      ptx::cp_async_wait_group<0>();
    }
  }

  // The same with only the loads that PTX promises to be atomic.
  __device__ void through_registers(int round) const {
    constexpr int kBatch = std::min(kMost, 4);
#pragma unroll 1
    for (int first = 0; first < kMost; first += kBatch) {
      WidePack<float> packets[kBatch];
      collect(packets, from + first * kStride, kStride, count - first, round);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) ptx::store_shared(to + (first + i) * kStride, packets[i]);
      }
    }
  }

  template <class Function>
  __device__ void each(Function function) const {
    constexpr int kBatch = ceil_div(kMost, ceil_div(kMost, 12));
#pragma unroll 1
    for (int first = 0; first < kMost; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) function((first + i) * kStride);
      }
    }
  }
};

}  // namespace seqops::rnn::mailbox

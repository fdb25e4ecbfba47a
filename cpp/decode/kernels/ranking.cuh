// Keeps the best few of the candidates that a block's threads offer, in order.
#pragma once

#include "decode/kernels/arguments.h"

namespace seqops::decode {

// A score and a number, as an integer that is larger for the higher score, or else for the lower
// number. 0 is no candidate.
using Candidate = uint64_t;

__device__ inline Candidate candidate(float score, uint32_t number) {
  if (!(score > -INFINITY)) return 0;
  const uint32_t bits = __float_as_uint(score + 0.f);
  return Candidate(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~number;
}

__device__ inline uint32_t number_of(Candidate c) { return ~uint32_t(c); }

__device__ inline float score_of(Candidate c) {
  const uint32_t ordered = c >> 32;
  return __uint_as_float(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
}

// Every thread has its own copy of this object, and all copies stay equal.
class Ranking {
 public:
  struct Shared {
    Candidate lists[2][kMaxBeamWidth + kThreads];
    uint32_t offers;  // counts up from 0 and is never reset, which spares a barrier
  };

  __device__ Ranking(Shared& shared, int width) : shared_(shared), width_(width) {}

  __device__ int size() const { return size_; }
  __device__ Candidate operator[](int rank) const { return shared_.lists[list_][rank]; }
  __device__ void clear() { size_ = 0, last_ = 0, least_ = -INFINITY; }

  // Whether a score of up to `bound` could get in. The bound may have been rounded otherwise.
  __device__ bool may_admit(float bound) const { return bound > least_; }
  __device__ bool admits(Candidate c) const { return c > last_; }

  // The whole block calls this. The order in which its threads arrive changes nothing.
  __device__ void offer(Candidate own) {
    Candidate* list = shared_.lists[list_];
    if (admits(own)) list[size_ + (atomicAdd(&shared_.offers, 1) - offers_)] = own;
    const int added = __syncthreads_count(admits(own)), count = size_ + added;
    if (added == 0) return;
    offers_ += added, list_ ^= 1, size_ = min(count, width_);
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const Candidate c = list[i];
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += list[other] > c;
      if (rank < width_) shared_.lists[list_][rank] = c;
    }
    __syncthreads();
    if (size_ < width_) return;
    last_ = (*this)[width_ - 1];
    least_ = score_of(last_) - 1e-3f - 1e-5f * fabsf(score_of(last_));
  }

 private:
  Shared& shared_;
  const int width_;
  int size_ = 0, list_ = 0;
  uint32_t offers_ = 0;
  Candidate last_ = 0;
  float least_ = -INFINITY;
};

}  // namespace seqops::decode

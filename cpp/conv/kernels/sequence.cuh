// One channel of one row of a side that is channels first: its positions lie next to each other.
//
// A sequence may start anywhere within a vector, as the number of steps need not be round. It is
// still moved in aligned vectors, and only its ends go element by element.
#pragma once

#include "conv/kernels/epilogue.cuh"

namespace seqops::conv {

template <class Element>
class Sequence {
  static constexpr int kWidth = kWide<Element>;
  using Vector = WidePack<Element>;

 public:
  Sequence() = default;
  __device__ Sequence(const Side& side, int64_t row, int channel)
      : data_(static_cast<const Element*>(side.data) +
              (row * side.channels + channel) * side.steps),
        length_(side.length(row)) {}

  // How far a position lies into its vector.
  __device__ int skew(int position) const {
    return (uint32_t(uintptr_t(data_)) / uint32_t(sizeof(Element)) + position) % kWidth;
  }

  __device__ bool has(int position) const { return uint32_t(position) < length_; }
  __device__ float operator[](int position) const { return float(data_[position]); }

  // Of the row that lies `rows` further on.
  __device__ void prefetch(const Side& side, int rows, int position) const {
    if (position < side.steps)
      ptx::prefetch_to_l2(data_ + position + int64_t(rows) * side.channels * side.steps);
  }

  // The positions from `first` on, with zeros outside the length.
  template <int kCount>
  __device__ __forceinline__ void read(float (&values)[kCount], int first) const {
    constexpr int kVectors = ceil_div(kCount + kWidth - 1, kWidth);
    Vector vectors[kVectors];
    read_vectors(vectors, first - skew(first));
    Pack<Element, kVectors * kWidth> all;
#pragma unroll
    for (int w = 0; w < 4 * kVectors; ++w) all.words[w] = vectors[w / 4].words[w % 4];
    const int bytes = skew(first) * sizeof(Element);
    if (bytes & 8) drop<8>(all.words);
    if (bytes & 4) drop<4>(all.words);
    if (bytes & 2) drop<2>(all.words);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = all[i];
  }

  // Vectors that lie kApart positions apart, from a `first` without skew on.
  template <int kApart = kWidth, int kCount>
  __device__ __forceinline__ void read_vectors(Vector (&vectors)[kCount], int first) const {
    const Element* from = ptx::base_pointer(data_ + first);
#pragma unroll
    for (int v = 0; v < kCount; ++v)
      vectors[v] = has_vector(first + v * kApart) ? Vector::load(from + v * kApart) : Vector{};
    if (uint32_t(first | length_) % kWidth == 0) return;
    if (first >= 0 && first + (kCount - 1) * kApart + kWidth <= length_) return;
#pragma unroll
    for (int v = 0, at = first; v < kCount; ++v, at += kApart) {
      if (has_vector(at) || at <= -kWidth || at >= length_) continue;
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = has(at + i) ? float(from[v * kApart + i]) : 0.f;
      vectors[v] = Vector::of(values);
    }
  }

  // Ends a pass as `finish` does, for a vector of sums from `first` on, which has no skew. `array`
  // has the shape of the sequence's `side`.
  __device__ __forceinline__ void write(const Pass& pass, const Side& side, void* array,
                                        const float* sums, int first) const {
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = sums[i];
    const bool is_inside = has_vector(first);
    if (!is_inside) {
      asm volatile("");  // keeps this branch, which is rare
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = first + i < length_ ? values[i] : 0.f;
    }
    const int64_t at = data_ + first - static_cast<const Element*>(side.data);
    activate_and_store<Element>(pass, array, values, [&](Element* to) {
      if (is_inside || (first >= 0 && first + kWidth <= side.steps))
        return ptx::store_global_if(true, to + at, Vector::of(values));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (uint32_t(first + i) < side.steps) to[at + i] = Element(values[i]);
      }
    });
  }

 private:
  __device__ bool has_vector(int first) const {
    return uint32_t(first) < max(length_ - kWidth + 1, 0);
  }

  // Moves the contents of `words` towards their start.
  template <int kBytes, int kWords>
  __device__ __forceinline__ static void drop(uint32_t (&words)[kWords]) {
    asm volatile("");  // keeps the caller's branch, which a whole warp mostly takes or skips
#pragma unroll
    for (int w = 0; w + ceil_div(kBytes, 4) < kWords; ++w)
      words[w] = kBytes == 2 ? __funnelshift_r(words[w], words[w + 1], 16) : words[w + kBytes / 4];
  }

  const Element* data_;
  int length_;
};

}  // namespace seqops::conv

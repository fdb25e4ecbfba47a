// Small problems that together run every kernel, for compute-sanitizer. Results are not read.
#pragma once

#include <vector>

#include "host/launch.h"

namespace seqops {

// Each buffer is an allocation of its exact size, so that memcheck sees any access beyond it.
class Buffers {
 public:
  Buffers() = default;
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (void* pointer : pointers_) cudaFree(pointer);
  }

  template <class T>
  T* zeros(int64_t count) {
    void*& pointer = pointers_.emplace_back();
    check(cudaMalloc(&pointer, count * sizeof(T)), "allocating");
    check(cudaMemset(pointer, 0, count * sizeof(T)), "clearing");
    return static_cast<T*>(pointer);
  }

  void* elements(Format format, int64_t count) {
    return zeros<char>(count * element_bytes(format));
  }

  template <class T>
  T* repeated(int64_t count, const std::vector<T>& pattern) {
    std::vector<T> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = pattern[i % pattern.size()];
    T* pointer = zeros<T>(count);
    check(cudaMemcpy(pointer, values.data(), count * sizeof(T), cudaMemcpyHostToDevice), "copying");
    return pointer;
  }

  int32_t* wild_lengths(int64_t rows, int size) {
    return repeated<int32_t>(rows, {INT32_MAX, size * 2 / 3, INT32_MIN, size, 0, -1, size + 1});
  }

 private:
  std::vector<void*> pointers_;
};

void false_alarm();

namespace rnn {
void persistent_cells(Format format);
void persistent_holdings(Format format);
void streamed_layers(Format format);
}  // namespace rnn

namespace conv {
void dense_layers(Format format);
void depthwise_layers(Format format);
void few_channel_layers(Format format);
}  // namespace conv

namespace ctc {
void lattices(Format format);
}

namespace dropout {
void masks(Format format);
}

}  // namespace seqops

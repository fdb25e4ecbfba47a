// Small problems that together run every kernel, for compute-sanitizer. Results are not read.
#pragma once

#include <vector>

#include "host/stream.h"

namespace seqops {

// Each buffer is an allocation of its exact size, so that memcheck sees any access beyond it.
class Buffers {
 public:
  Buffers() = default;
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    SEQOPS_DRIVER(cuCtxSynchronize)();
    for (const CUdeviceptr pointer : pointers_) SEQOPS_DRIVER(cuMemFree)(pointer);
  }

  template <class T>
  T* zeros(int64_t count) {
    if (count == 0) return nullptr;
    CUdeviceptr& pointer = pointers_.emplace_back();
    SEQOPS_CHECKED(cuMemAlloc, &pointer, count * sizeof(T));
    SEQOPS_CHECKED(cuMemsetD8, pointer, 0, count * sizeof(T));
    return reinterpret_cast<T*>(pointer);
  }

  void* elements(Format format, int64_t count) {
    return zeros<char>(count * element_bytes(format));
  }

  template <class T>
  T* repeated(int64_t count, const std::vector<T>& pattern) {
    std::vector<T> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = pattern[i % pattern.size()];
    T* pointer = zeros<T>(count);
    SEQOPS_CHECKED(cuMemcpyHtoD, CUdeviceptr(pointer), values.data(), count * sizeof(T));
    return pointer;
  }

  int32_t* wild_lengths(int64_t rows, int size) {
    return repeated<int32_t>(rows, {INT32_MAX, size * 2 / 3, INT32_MIN, size, 0, -1, size + 1});
  }

 private:
  std::vector<CUdeviceptr> pointers_;
};

void false_alarm(Stream& stream);

namespace rnn {
void forward_cells(Format format, Stream& stream);
void backward_cells(Format format, Stream& stream);
void persistent_gemms(Format format, Stream& stream);
void compact_layers(Format format, Stream& stream);
void pairs(Format format, Stream& stream);
void streamed_layers(Format format, Stream& stream);
void wide_layers(Format format, Stream& stream);
void fused_layers(Format format, Stream& stream);
void input_gemms(Format format, Stream& stream);
void weight_gradients(Format format, Stream& stream);
}  // namespace rnn

namespace scan {
void generated_cells(Format format, Stream& stream);
}

namespace conv {
void dense_layers(Format format, Stream& stream);
void narrow_layers(Format format, Stream& stream);
void depthwise_layers(Format format, Stream& stream);
void channels_first_layers(Format format, Stream& stream);
void few_channel_layers(Format format, Stream& stream);
}  // namespace conv

namespace ctc {
void lattices(Format format, Stream& stream);
}

namespace decode {
void searches(Format format, Stream& stream);
}

namespace dropout {
void masks(Format format, Stream& stream);
}

}  // namespace seqops

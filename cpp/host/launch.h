// Host-side helpers for launchers: number formats, errors, and integer arithmetic.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace seqops {

// An element type together with the way it is multiplied.
enum class Format { kBfloat16, kFloat16, kTensorFloat32, kFloat32 };

constexpr int element_bytes(Format format) {
  return format == Format::kBfloat16 || format == Format::kFloat16 ? 2 : 4;
}

// The widest access that `bytes` are a multiple of.
constexpr int access_bytes(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

// Tiled GEMMs take their operands in lines of this many bytes along K.
constexpr int kLineBytes = 128;

template <class A, class B>
constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Reads a number as digits of mixed bases, the fastest first: a block's place in a flat grid.
struct Digits {
  uint32_t rest;
  constexpr int take(uint32_t base) {
    const uint32_t digit = rest % base;
    rest /= base;
    return int(digit);
  }
};

// Launchers throw; the FFI handler turns that into an XLA error.
inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(status));
}

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// For buffers that a kernel moves in vectors of `vector_bytes`. XLA can hand a custom call a
// pointer into a larger array, and a misaligned access would end the CUDA context.
inline void require_aligned(int vector_bytes, std::initializer_list<const void*> pointers) {
  for (const void* pointer : pointers) {
    if (is_aligned(pointer, access_bytes(vector_bytes))) continue;
    throw std::runtime_error("a buffer is not aligned to " +
                             std::to_string(access_bytes(vector_bytes)) +
                             " bytes, probably as it is a slice: export this program again");
  }
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading a device attribute");
  return value;
}

// The size of a one-dimensional grid.
inline unsigned grid_size(int64_t blocks) {
  if (blocks > INT32_MAX) throw std::runtime_error("the problem needs more than 2^31 blocks");
  return unsigned(blocks);
}

inline cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel for this device");
  return attributes;
}

// Lets `kernel` use all the shared memory a block can have. Always asking for the same amount
// keeps launches from two threads from undoing each other's request.
inline void allow_all_shared_memory(const void* kernel) {
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             bytes - int(attributes_of(kernel).sharedSizeBytes)),
        "raising a kernel's shared memory");
}

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
  // Blocks may wait for each other only if they are sure to run at once: all of a cooperative
  // launch, or those of one cluster.
  bool cooperative = false;
  int cluster = 1;

  // The result points to `attribute`.
  cudaLaunchConfig_t config(cudaStream_t stream, cudaLaunchAttribute& attribute) const {
    if (cooperative) {
      attribute = {cudaLaunchAttributeCooperative};
      attribute.val.cooperative = 1;
    } else {
      attribute = {cudaLaunchAttributeClusterDimension};
      attribute.val.clusterDim = {unsigned(cluster), 1, 1};
    }
    return {blocks, threads, size_t(shared_bytes), stream, &attribute, cooperative || cluster > 1};
  }
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const void* function = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > 32 * 1024) allow_all_shared_memory(function);
  void* pointers[] = {&arguments...};
  cudaLaunchAttribute attribute;
  const cudaLaunchConfig_t config = grid.config(stream, attribute);
  check(cudaLaunchKernelExC(&config, function, pointers), "launching a kernel");
}

}  // namespace seqops

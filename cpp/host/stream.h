// Where launchers put their work.
#pragma once

#include <initializer_list>
#include <vector>

#include "device/tensor_map.h"
#include "host/device.h"

namespace seqops {

struct Grid {
  int64_t blocks;
  int threads, shared_bytes = 0;
  // Blocks may wait for each other only if they are sure to run at once: all of a cooperative
  // launch, or those of one cluster.
  bool cooperative = false;
  int cluster = 1;
  int blocks_y = 1;
  // The kernel may start before the one before it has ended: see `ptx::await_previous_kernel`.
  bool starts_early = false;

  // The result points to `attributes`.
  CUlaunchConfig config(CUstream stream, CUlaunchAttribute (&attributes)[3]) const;
};

// How TMA copies an array: see device/tensor_map.h.
struct Panels {
  int rows, parts;           // of one copy
  bool rounds = false;       // float32 is rounded to TF32 as it is loaded
  bool parts_first = false;  // in memory, that axis comes before all others
};

// A count of blocks or tiles, which the kernels hold in an int.
inline int grid_size(int64_t blocks) {
  if (blocks > INT32_MAX) throw std::runtime_error("the problem needs more than 2^31 blocks");
  return int(blocks);
}

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// For buffers that a kernel moves in vectors of `vector_bytes`. XLA can hand a custom call a
// pointer into a larger array, and a misaligned access would end the CUDA context.
void require_aligned(int vector_bytes, const void* pointer);

// A launcher runs twice. In a dry run the stream only lists the kernels, so that they can be loaded
// ahead of time. Then it launches them, perhaps while a CUDA graph is captured: so a launcher never
// allocates, synchronises, or reads device memory.
class Stream {
 public:
  Stream(const Device& device, CUstream stream) : device_(device), stream_(stream) {}
  static Stream dry_run(const Device& device, std::vector<Kernel>& kernels);

  const Device& device() const { return device_; }

  // Every kernel takes one struct.
  template <class Arguments>
  void launch(const Kernel& kernel, const Grid& grid, Arguments arguments) {
    launch_with(kernel, grid, &arguments);
  }

  void fill(void* to, uint8_t value, int64_t bytes);

  TensorMap tensor_map(const void* array, Format format, std::array<int64_t, 4> shape,
                       const Panels& panels) const;

  void require_aligned(int vector_bytes, std::initializer_list<const void*> pointers) const;

  // For a choice between launches that depends on a sequence's length. A dry run takes both, so
  // that no other length has a kernel left to compile.
  template <class IfLong, class IfShort>
  void by_length(bool is_long, IfLong if_long, IfShort if_short) {
    if (is_long || listed_) if_long();
    if (!is_long || listed_) if_short();
  }

 private:
  void launch_with(const Kernel& kernel, const Grid& grid, void* arguments);

  Device device_;
  CUstream stream_;
  std::vector<Kernel>* listed_ = nullptr;
};

}  // namespace seqops

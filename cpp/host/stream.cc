#include "host/stream.h"

#include "device/tile_sizes.h"
#include "host/modules.h"

namespace seqops {

CUlaunchConfig Grid::config(CUstream stream, CUlaunchAttribute (&attributes)[3]) const {
  unsigned count = 0;
  if (cooperative) {
    attributes[count] = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    attributes[count++].value.cooperative = 1;
  }
  if (cluster > 1) {
    attributes[count] = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
    attributes[count++].value.clusterDim = {unsigned(cluster), 1, 1};
  }
  if (starts_early) {
    attributes[count] = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  return {.gridDimX = unsigned(grid_size(blocks)),
          .gridDimY = unsigned(blocks_y),
          .gridDimZ = 1,
          .blockDimX = unsigned(threads),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = unsigned(shared_bytes),
          .hStream = stream,
          .attrs = attributes,
          .numAttrs = count};
}

void require_aligned(int vector_bytes, const void* pointer) {
  if (is_aligned(pointer, access_bytes(vector_bytes))) return;
  throw std::runtime_error("a buffer is not aligned to " +
                           std::to_string(access_bytes(vector_bytes)) +
                           " bytes, probably as it is a slice: export this program again");
}

Stream Stream::dry_run(const Device& device, std::vector<Kernel>& kernels) {
  Stream stream(device, nullptr);
  stream.listed_ = &kernels;
  return stream;
}

void Stream::fill(void* to, uint8_t value, int64_t bytes) {
  if (!listed_ && bytes) SEQOPS_CHECKED(cuMemsetD8Async, CUdeviceptr(to), value, bytes, stream_);
}

TensorMap Stream::tensor_map(const void* array, Format format, std::array<int64_t, 4> shape,
                             const Panels& panels) const {
  if (listed_ || !array) return {};
  require_aligned(kVectorBytes, {array});
  // The driver counts the axes from the last.
  const uint32_t size = element_bytes(format);
  cuuint64_t sizes[4], strides[3], bytes = size * shape[3];
  std::ranges::reverse_copy(shape, sizes);
  for (const int axis : panels.parts_first ? std::array{2, 3, 1} : std::array{1, 2, 3})
    strides[axis - 1] = bytes, bytes *= sizes[axis];
  const cuuint32_t box[] = {kLineBytes / size, cuuint32_t(panels.parts), cuuint32_t(panels.rows),
                            1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapDataType type = size == 2       ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : panels.rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  SEQOPS_CHECKED(cuTensorMapEncodeTiled, &map, type, 4, const_cast<void*>(array), sizes, strides,
                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

void Stream::require_aligned(int vector_bytes, std::initializer_list<const void*> pointers) const {
  if (listed_) return;
  for (const void* pointer : pointers) seqops::require_aligned(vector_bytes, pointer);
}

void Stream::launch_with(const Kernel& kernel, const Grid& grid, void* arguments) {
  // The driver would not notice where a test gives the card another's limits.
  if (grid.shared_bytes > device_.shared_bytes)
    throw std::runtime_error(kernel.name + " needs more shared memory than this card has");
  if (listed_) {
    if (std::ranges::find(*listed_, kernel) == listed_->end()) listed_->push_back(kernel);
  } else if (grid.blocks > 0) {
    CUlaunchAttribute attributes[3];
    const CUlaunchConfig config = grid.config(stream_, attributes);
    SEQOPS_CHECKED(cuLaunchKernelEx, &config, function_for(kernel, device_.target), &arguments,
                   nullptr);
  }
}

}  // namespace seqops

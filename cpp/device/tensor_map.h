// What tells TMA, Hopper's copy engine, the shape of an array in global memory.
#pragma once

#include "device/common.h"

namespace seqops {

// For an array [instances, rows, parts, columns]. One copy moves a panel: 128 bytes of columns, of
// some rows and parts. They lie swizzled in shared memory as wgmma wants them. Beyond the array a
// load gives zeros, and a store does nothing. `Stream::tensor_map` makes one.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// Where a panel starts in such an array.
struct PanelOrigin {
  int instance, row, part, column;
};

}  // namespace seqops

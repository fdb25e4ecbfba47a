#include "dropout/dropout.h"

#include "parts.h"

namespace seqops::dropout {

void masks(Format format) {
  constexpr int kGroups = 2, kRows = 3;
  for (const int columns : {33, 2048}) {
    Buffers buffers;
    const int size = kGroups * kRows * columns;
    run({format, kGroups, kRows, columns, buffers.elements(format, size),
         buffers.zeros<uint32_t>(kGroups * kRows), buffers.zeros<uint32_t>(kGroups * 2),
         buffers.zeros<uint32_t>(kGroups), buffers.zeros<float>(kGroups),
         buffers.elements(format, size)},
        nullptr);
  }
}

}  // namespace seqops::dropout

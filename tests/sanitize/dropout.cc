#include "dropout/launchers.h"
#include "parts.h"

namespace seqops::dropout {

void masks(Format format, Stream& stream) {
  constexpr int kInstances = 2, kRows = 3;
  for (const int columns : {33, 2048}) {
    Buffers buffers;
    const int size = kInstances * kRows * columns;
    run({format, kInstances, kRows, columns, buffers.elements(format, size),
         buffers.zeros<uint32_t>(kInstances * kRows), buffers.zeros<uint32_t>(kInstances * 2),
         buffers.zeros<uint32_t>(kInstances), buffers.zeros<float>(kInstances),
         buffers.elements(format, size)},
        stream);
  }
}

}  // namespace seqops::dropout

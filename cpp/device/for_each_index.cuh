// A loop whose index is a constant.
#pragma once

namespace seqops {

template <int kValue>
struct Index {
  static constexpr int kIs = kValue;
};

// Calls `function(Index<0>())` and so on, for code that needs each index as a constant.
template <int kCount, int kFirst = 0, class Function>
__device__ __forceinline__ void for_each_index(Function function) {
  if constexpr (kFirst < kCount) {
    function(Index<kFirst>());
    for_each_index<kCount, kFirst + 1>(function);
  }
}

}  // namespace seqops

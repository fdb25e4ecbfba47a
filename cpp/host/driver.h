// Calls to the CUDA driver, which the extension does not link against.
#pragma once

#include <cuda.h>

#include "host/library.h"

namespace seqops {

inline const Library& driver() {
  static const Library library("libcuda.so.1");
  return library;
}

// cuda.h maps many names to versioned ones, such as cuMemAlloc_v2, and this expands them first.
#define SEQOPS_QUOTE(text) #text
#define SEQOPS_DRIVER(name)                                                                     \
  ([] {                                                                                         \
    static const auto found = ::seqops::driver().function<decltype(&name)>(SEQOPS_QUOTE(name)); \
    return found;                                                                               \
  }())

// Calls the driver's function `name`, and throws if it fails. Handlers turn that into an XLA error.
#define SEQOPS_CHECKED(name, ...) ::seqops::check(SEQOPS_DRIVER(name)(__VA_ARGS__), #name)

inline void check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  SEQOPS_DRIVER(cuGetErrorString)(status, &text);
  throw std::runtime_error(std::string(function) + " failed: " + (text ? text : "unknown error"));
}

}  // namespace seqops

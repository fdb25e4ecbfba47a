// The kernels that this process has loaded, in each CUDA context.
#pragma once

#include <span>

#include "host/driver.h"
#include "host/kernel.h"

namespace seqops {

// Unlike a context's address, this is never used again for another.
uint64_t current_context();

// The kernel in the current context. It is compiled and loaded first if need be.
CUfunction function_for(const Kernel& kernel, const Target& target);

// Compiles any of `kernels` that need it, on all cores.
void compile_all(std::span<const Kernel> kernels, const Target& target);

// The same, and then loads them.
void load_all(std::span<const Kernel> kernels, const Target& target);

}  // namespace seqops

// The run-time compiler.
#pragma once

#include <vector>

#include "host/kernel.h"

namespace seqops {

struct Cubin {
  std::string symbol;  // the kernel's mangled name
  std::string log;     // with ptxas's counts of registers and stack
  std::string image;
};

namespace nvrtc {

// The libraries to try, in order. It must be called before anything else here, if at all.
// JAX_SEQOPS_NVRTC overrides it.
void look_in(std::vector<std::string> libraries);

struct Installation {
  std::string path;
  int major, minor;
  std::vector<int> architectures;
};

// Like all that follows, it throws if no library opens.
const Installation& installation();

// Everything that decides a kernel's cubin, as text.
std::string key_of(const Kernel& kernel, const Target& target);

Cubin compile(const Kernel& kernel, const Target& target);

}  // namespace nvrtc
}  // namespace seqops

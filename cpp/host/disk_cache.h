// Keeps cubins between processes. Any number of them may share the folder, and a fault in it costs
// only the time to compile again.
#pragma once

#include <filesystem>

#include "host/nvrtc.h"

namespace seqops::disk_cache {

// Empty if the environment names none.
std::filesystem::path folder();

// Reads the kernel's cubin, or else compiles and stores it.
Cubin read_or_compile(const Kernel& kernel, const Target& target);

}  // namespace seqops::disk_cache

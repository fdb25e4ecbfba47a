// All device code, which the build copies into the extension. A kernel and its launcher therefore
// always agree on the structs that they share.
#pragma once

#include <span>

namespace seqops {

struct Source {
  const char *name, *text;
};

extern const std::span<const Source> kSources;
extern const char* const kSourcesHash;

}  // namespace seqops

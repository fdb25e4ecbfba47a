// What launchers may use of a card.
#pragma once

#include <array>

#include "host/driver.h"
#include "host/kernel.h"

namespace seqops {

constexpr int kLeastArchitecture = 80, kMaxCluster = 16;

struct Device {
  Target target;
  int multiprocessors;
  int shared_bytes;  // the most that a block can have
  // How many clusters of each size run at once, with one block to a multiprocessor.
  std::array<int, kMaxCluster + 1> clusters;

  Architecture architecture() const { return {target.code_of}; }
  auto operator<=>(const Device&) const = default;
};

// Of the current context's device.
int device_attribute(CUdevice_attribute attribute);
const Device& current_device();

// For tracing, when no context is current. Counting clusters needs one.
Device first_device_without_clusters();

// For programs that run without XLA, which would otherwise make a context current.
void use_first_device();

// For tests: "a100", "l4", "h100", "b200" or "rtx5090". It needs no GPU.
Device card_named(std::string_view name);

// For tests: the current device, running the code of `card` within the limits of both.
Device current_device_as(Device card);

}  // namespace seqops

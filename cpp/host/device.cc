#include "host/device.h"

#include "host/memo.h"
#include "host/modules.h"
#include "host/stream.h"

namespace seqops {
namespace {

void count_clusters(Device& device) {
  const CUfunction probe = function_for({"device/probe.cuh", "occupancy_probe"}, device.target);
  for (int size = 2; size <= kMaxCluster; ++size) {
    const Grid grid{
        .blocks = size, .threads = 32, .shared_bytes = device.shared_bytes, .cluster = size};
    CUlaunchAttribute attributes[3];
    const CUlaunchConfig config = grid.config(nullptr, attributes);
    // A card may refuse the larger sizes.
    if (SEQOPS_DRIVER(cuOccupancyMaxActiveClusters)(&device.clusters[size], probe, &config))
      device.clusters[size] = 0;
  }
}

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value;
  SEQOPS_CHECKED(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

CUdevice first_ordinal() {
  CUdevice device;
  SEQOPS_CHECKED(cuInit, 0);
  SEQOPS_CHECKED(cuDeviceGet, &device, 0);
  return device;
}

CUdevice current_ordinal() {
  CUdevice device;
  SEQOPS_CHECKED(cuCtxGetDevice, &device);
  return device;
}

Device without_clusters(CUdevice device) {
  const int architecture = 10 * attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  return {{architecture, architecture},
          attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

Device measure_device() {
  Device device = without_clusters(current_ordinal());
  // Lowering picks plain JAX for such a card, so this program was lowered on another.
  if (device.target.runs_on < kLeastArchitecture) {
    throw std::runtime_error(
        "this card is older than Ampere: export the program with implementation=\"xla\"");
  }
  if (device_attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)) count_clusters(device);
  return device;
}

}  // namespace

int device_attribute(CUdevice_attribute attribute) {
  return attribute_of(current_ordinal(), attribute);
}

Device first_device_without_clusters() { return without_clusters(first_ordinal()); }

const Device& current_device() {
  static auto& devices = *new Memo<uint64_t, Device>;
  return devices.get(current_context(), measure_device);
}

void use_first_device() {
  CUcontext context;
  SEQOPS_CHECKED(cuDevicePrimaryCtxRetain, &context, first_ordinal());
  SEQOPS_CHECKED(cuCtxSetCurrent, context);
}

Device card_named(std::string_view name) {
  // Measured on Hopper. The later cards' counts are a guess.
  constexpr std::array kClusters{0, 0, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7};
  const auto card = [&](int architecture, int multiprocessors, int shared_kilobytes, int cluster) {
    Device device{{architecture, architecture}, multiprocessors, 1024 * shared_kilobytes};
    std::copy_n(kClusters.begin(), cluster + 1, device.clusters.begin());
    return device;
  };
  if (name == "a100") return card(80, 108, 163, 1);
  if (name == "l4") return card(89, 58, 99, 1);
  if (name == "h100") return card(90, 132, 227, 16);
  if (name == "b200") return card(100, 148, 227, 16);
  if (name == "rtx5090") return card(120, 170, 99, 8);
  throw std::runtime_error("no card is named " + std::string(name));
}

Device current_device_as(Device card) {
  const Device& real = current_device();
  card.target.runs_on = real.target.runs_on;
  card.multiprocessors = std::min(card.multiprocessors, real.multiprocessors);
  card.shared_bytes = std::min(card.shared_bytes, real.shared_bytes);
  for (int size = 0; size <= kMaxCluster; ++size)
    card.clusters[size] = std::min(card.clusters[size], real.clusters[size]);
  return card;
}

}  // namespace seqops

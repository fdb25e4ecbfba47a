// Launches the persistent kernels, and measures what they can have of a device.
#include <map>

#include "device/math.cuh"
#include "rnn/kernels/pack_weights.cuh"
#include "rnn/launchers.h"

namespace seqops::rnn {
namespace {

PersistentKernel kernel_for(Format format, bool backward, Scope scope) {
  using enum Scope;
  return with_math<false>(format, [&]<class Math>(Math) {
    if (scope == kBlock) return persistent_kernel<Math, kBlock>(backward);
    if (scope == kCluster) return persistent_kernel<Math, kCluster>(backward);
    return persistent_kernel<Math, kGrid>(backward);
  });
}

void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing large clusters");
}

// Every launch has all the threads that the kernel was compiled for, as its warps trade registers.
int block_threads(const void* kernel) { return attributes_of(kernel).maxThreadsPerBlock; }

Device measure_device() {
  Device device{device_attribute(cudaDevAttrMultiProcessorCount),
                device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  const bool clusters = device_attribute(cudaDevAttrClusterLaunch);
  const void* kernel = reinterpret_cast<const void*>(
      kernel_for(Format::kBfloat16, false, clusters ? Scope::kCluster : Scope::kBlock));
  device.cell_threads = block_threads(kernel) - 32 * kMaxGemmWarps;
  // A card with clusters may be running a build that has only Ampere's PTX.
  if (!clusters || attributes_of(kernel).ptxVersion < 90) return device;
  allow_all_shared_memory(kernel);
  allow_large_clusters(kernel);
  for (int size = 2; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute attribute;
    const Grid grid{size, block_threads(kernel), device.shared_bytes, false, size};
    const cudaLaunchConfig_t config = grid.config(nullptr, attribute);
    // A card may refuse the larger sizes.
    if (cudaOccupancyMaxActiveClusters(&device.clusters[size], kernel, &config) != cudaSuccess) {
      cudaGetLastError();
      device.clusters[size] = 0;
    }
  }
  return device;
}

}  // namespace

const Device& current_device() {
  thread_local std::map<int, Device> known;
  int ordinal;
  check(cudaGetDevice(&ordinal), "finding the current device");
  if (!known.contains(ordinal)) known.emplace(ordinal, measure_device());
  return known.at(ordinal);
}

void run_persistent(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  problem.require_aligned_units(plan.units_per_thread);
  PersistentArguments arguments{problem, plan, 0};
  with_math<false>(problem.format, [&]<class Math>(Math) {
    launch(pack_weights<Math>, {grid_size(ceil_div(plan.weight_bytes / 16, 256)), 256}, stream,
           arguments);
  });

  const PersistentKernel recurrence = kernel_for(problem.format, problem.backward, plan.scope);
  const void* kernel = reinterpret_cast<const void*>(recurrence);
  const bool grid = plan.scope == Scope::kGrid;
  const int cluster = plan.scope == Scope::kCluster ? plan.blocks : 1;
  if (cluster > 1) allow_large_clusters(kernel);
  // A cooperative launch must fit at once, so a grid runs in waves.
  const int groups = grid_size(int64_t(plan.groups_per_layer) * problem.layers());
  const int wave = grid ? plan.groups_at_once : groups;
  for (; arguments.first_group < groups; arguments.first_group += wave) {
    if (grid) {
      check(cudaMemsetAsync(problem.workspace + plan.weight_bytes, 0,
                            plan.workspace_bytes - plan.weight_bytes, stream),
            "clearing the mailboxes");
    }
    const int64_t blocks = int64_t(std::min(wave, groups - arguments.first_group)) * plan.blocks;
    launch(recurrence, {grid_size(blocks), block_threads(kernel), plan.shared_bytes, grid, cluster},
           stream, arguments);
  }
}

}  // namespace seqops::rnn

// Launches the resident kernels, and measures what they can have of a device.
#include <map>

#include "common/math.cuh"
#include "rnn/launchers.h"
#include "rnn/resident.h"

namespace seqops::rnn {
namespace {

ResidentKernels kernels_for(Format format, bool backward, Home home) {
  return with_math(format,
                   [&]<class Math>(Math) { return resident_kernels<Math>(backward, home); });
}

const void* prepared_kernel(Format format, bool backward, Home home) {
  const void* kernel =
      reinterpret_cast<const void*>(kernels_for(format, backward, home).recurrence);
  allow_all_shared_memory(kernel);
  if (home == Home::kCluster) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
  return kernel;
}

// Every launch has all the threads that the kernel was compiled for, as its warps trade registers.
int block_threads(const void* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel for this device");
  return attributes.maxThreadsPerBlock;
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {unsigned(blocks), 1, 1};
  return attribute;
}

Device measure_device() {
  Device device{device_attribute(cudaDevAttrMultiProcessorCount),
                device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  const bool clusters = device_attribute(cudaDevAttrClusterLaunch);
  const void* kernel =
      prepared_kernel(Format::kBfloat16, false, clusters ? Home::kCluster : Home::kBlock);
  device.cell_threads = block_threads(kernel) - 32 * kMaxProductWarps;
  for (int size = 2; clusters && size <= kMaxCluster; ++size) {
    cudaLaunchAttribute attribute = cluster_of(size);
    const cudaLaunchConfig_t config{
        dim3(size), dim3(block_threads(kernel)), size_t(device.shared_bytes), nullptr, &attribute,
        1};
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

void run_resident(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  ResidentArguments arguments{problem, plan, 0};
  launch(kernels_for(problem.format, problem.backward, plan.home).pack_weights,
         {grid_size(ceil_div(plan.weight_bytes / 16, 256)), 256}, stream, arguments);

  // Blocks that wait for each other must be launched as a cluster or cooperatively, or they could
  // hang a busy card. A cooperative launch must fit at once, so a grid runs in waves.
  const bool grid = plan.home == Home::kGrid;
  const void* kernel = prepared_kernel(problem.format, problem.backward, plan.home);
  cudaLaunchAttribute attribute = cluster_of(plan.blocks);
  if (grid) attribute.id = cudaLaunchAttributeCooperative, attribute.val.cooperative = 1;
  const int teams = grid_size(int64_t(plan.teams_per_layer) * problem.layers());
  const int wave = grid ? plan.teams_at_once : teams;
  for (; arguments.first_team < teams; arguments.first_team += wave) {
    if (grid) {
      check(cudaMemsetAsync(problem.workspace + plan.weight_bytes, 0,
                            plan.workspace_bytes - plan.weight_bytes, stream),
            "clearing the mailboxes");
    }
    const int64_t blocks = int64_t(std::min(wave, teams - arguments.first_team)) * plan.blocks;
    const cudaLaunchConfig_t config{
        grid_size(blocks), block_threads(kernel),    size_t(plan.shared_bytes), stream,
        &attribute,        plan.home != Home::kBlock};
    void* pointers[] = {&arguments};
    check(cudaLaunchKernelExC(&config, kernel, pointers), "launching the recurrence");
  }
}

}  // namespace seqops::rnn

// The resident kernel: weights stay on chip for the whole sequence, in one block, one cluster or
// the whole card.
//
// Its warps have two roles, and a tile of rows passes back and forth between them. While one
// tile is with the cells or on its way between blocks, the product warps serve the next. Each role
// picks its own variant at run time, so the variants add up rather than multiply.
#include <map>

#include "rnn/launchers.h"
#include "rnn/resident_cells.cuh"
#include "rnn/resident_product.cuh"

namespace seqops::rnn {
namespace {

template <class Math, bool kBackward>
__global__ __launch_bounds__(kResidentThreads, 1) void resident_recurrence(
    const __grid_constant__ ResidentArguments arguments) {
  const Team<kBackward> team(arguments);
  const Plan& plan = arguments.plan;
  const bool cluster = plan.home == Home::kCluster;
  // Zero weights meet the operand's padding, which must therefore hold no NaN.
  for (int at = kBarrierBytes + 16 * threadIdx.x; at < team.spilled_weights(); at += 16 * blockDim.x) {
    *reinterpret_cast<uint4*>(resident_shared + at) = {};
  }
  if (cluster && threadIdx.x < 2 * plan.tiles) {
    ptx::init_byte_barrier(team.byte_barrier(threadIdx.x / 2, threadIdx.x));
  }
  const int steps = team.steps();
  cluster ? ptx::cluster_sync() : __syncthreads();

  // Through a shuffle, the compiler knows that the role is the same for a whole warp.
  const int warp = __shfl_sync(ptx::kAllLanes, threadIdx.x / 32, 0);
  if (warp < plan.product_warps) {
    if (plan.stack == 1) {
      ProductWarp<Math, kBackward, 1>(team, warp).run(steps);
    } else if (plan.stack == 2) {
      ProductWarp<Math, kBackward, 2>(team, warp).run(steps);
    } else {
      ProductWarp<Math, kBackward, 4>(team, warp).run(steps);
    }
  } else {
    const Seat seat(plan, threadIdx.x - 32 * plan.product_warps);
    with_cell<Math::kExact>(arguments.problem.cell, [&]<class Cell>(Cell) {
      if (plan.strand == 2) {
        run_cells<Math, Cell, 2>(team, seat, steps);
      } else {
        run_cells<Math, Cell, 4>(team, seat, steps);
      }
    });
  }
  // No block may leave while its stores to the others are under way.
  if (cluster) ptx::cluster_sync();
}

const void* prepared_kernel(Format format, bool backward, bool clusters) {
  const void* kernel = with_math(format, [&]<class Math>(Math) {
    return reinterpret_cast<const void*>(backward ? resident_recurrence<Math, true>
                                                  : resident_recurrence<Math, false>);
  });
  allow_all_shared_memory(kernel);
  if (clusters) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
  return kernel;
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {unsigned(blocks), 1, 1};
  return attribute;
}

Device measure_device() {
  Device device{device_attribute(cudaDevAttrMultiProcessorCount),
                device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  if (!device_attribute(cudaDevAttrClusterLaunch)) return device;
  const void* kernel = prepared_kernel(Format::kBfloat16, false, true);
  for (int size = 2; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute attribute = cluster_of(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(kResidentThreads), size_t(device.shared_bytes),
                                    nullptr, &attribute, 1};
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
  with_math(problem.format, [&]<class Math>(Math) {
    launch(pack_weights<Math>, {grid_size(ceil_div(plan.weight_bytes / 16, 256)), 256}, stream, arguments);
  });

  // Blocks that wait for each other must be launched as a cluster or cooperatively, or they could
  // hang a busy card. A cooperative launch must fit at once, so a grid runs in waves.
  const bool grid = plan.home == Home::kGrid;
  const void* kernel = prepared_kernel(problem.format, problem.backward, plan.home == Home::kCluster);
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
    const cudaLaunchConfig_t config{grid_size(blocks),
                                    32 * plan.product_warps + plan.tiles * plan.tile_threads,
                                    size_t(plan.shared_bytes),
                                    stream,
                                    &attribute,
                                    plan.home != Home::kBlock};
    void* pointers[] = {&arguments};
    check(cudaLaunchKernelExC(&config, kernel, pointers), "launching the recurrence");
  }
}

}  // namespace seqops::rnn

#include "host/modules.h"

#include <future>
#include <thread>
#include <tuple>

#include "host/device.h"
#include "host/disk_cache.h"
#include "host/memo.h"

namespace seqops {
namespace {

// Devices of one kind share it. The tables are never destroyed, as XLA's threads may outlive main.
const Cubin& cubin_for(const Kernel& kernel, const Target& target) {
  static auto& cubins = *new Memo<std::tuple<Target, Kernel>, Cubin>;
  return cubins.get(std::tie(target, kernel),
                    [&] { return disk_cache::read_or_compile(kernel, target); });
}

CUfunction load(const Cubin& cubin, const Target& target) {
  CUmodule module;
  CUfunction function;
  SEQOPS_CHECKED(cuModuleLoadData, &module, cubin.image.data());
  SEQOPS_CHECKED(cuModuleGetFunction, &function, module, cubin.symbol.c_str());
  // Raising these limits once, to the most there is, saves doing it at each launch.
  int static_bytes;
  SEQOPS_CHECKED(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  const int all_bytes = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  SEQOPS_CHECKED(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 all_bytes - static_bytes);
  // A card may refuse this. Its count of such clusters is then zero.
  if (Architecture{target.runs_on}.has_clusters())
    SEQOPS_DRIVER(cuFuncSetAttribute)(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                                      1);
  return function;
}

}  // namespace

uint64_t current_context() {
  unsigned long long id;
  SEQOPS_CHECKED(cuCtxGetId, nullptr, &id);
  return id;
}

CUfunction function_for(const Kernel& kernel, const Target& target) {
  static auto& functions = *new Memo<std::tuple<uint64_t, Target, Kernel>, CUfunction>;
  const uint64_t context = current_context();
  return functions.get(std::tie(context, target, kernel),
                       [&] { return load(cubin_for(kernel, target), target); });
}

void compile_all(std::span<const Kernel> kernels, const Target& target) {
  std::atomic<size_t> next = 0;
  const auto compile_some = [&] {
    for (size_t i; (i = next++) < kernels.size();) cubin_for(kernels[i], target);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(kernels.size(), std::thread::hardware_concurrency()))
    helpers.push_back(std::async(compile_some));
  compile_some();
  for (std::future<void>& helper : helpers) helper.get();
}

void load_all(std::span<const Kernel> kernels, const Target& target) {
  compile_all(kernels, target);
  for (const Kernel& kernel : kernels) function_for(kernel, target);
}

}  // namespace seqops

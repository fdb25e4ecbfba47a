// A depthwise pass on tensor cores, forward or transposed.
#pragma once

#include "conv/kernels/toeplitz_redo.cuh"
#include "conv/kernels/toeplitz_slider.cuh"

namespace seqops::conv::toeplitz {

constexpr int kStages = kPassStages;

// Not inlined, or it would cost the main loop registers.
template <class Element>
__device__ __noinline__ void redo(const Problem& p, const Pass& pass, int splits) {
  const Share share(p, splits, ptx::kept(blockIdx.x));
  const Side& write = pass.transposed ? p.input : p.output;
  redo_pass<Element>(p, pass, write, share.instance, share.warp_channel(),
                     Walk(p, write.steps, share, splits));
}

template <class Math, int kAllChannels, int kDilation, bool kTransposed, Activation kActivation>
__global__ __launch_bounds__(kThreads, 2) void toeplitz_convolution(
    const __grid_constant__ PassArguments arguments) {
  const Problem p = with_sizes<kAllChannels, kDilation>(arguments.problem);
  Pass pass = specialised<kActivation>(arguments.pass);
  pass.transposed = kTransposed;
  const int splits = arguments.parts;
  using Element = typename Math::Element;
  extern __shared__ __align__(128) char shared[];
  const uint32_t windows = ptx::shared_address(shared), staged = windows + kStages * kWindowBytes;
  const Side &read = pass.transposed ? p.output : p.input,
             &write = pass.transposed ? p.input : p.output;
  const Share share(p, splits);
  const int behind = reach_behind(p, pass.transposed);
  Walk walk(p, write.steps, share, splits), ahead = walk;
  const auto fill_next = [&](int stage) {
    if (ahead.left > 0)
      fill<kWindow, Element>(windows + stage * kWindowBytes, read, ahead.row, share.first_channel,
                             ahead.first() - behind, p.dilation);
    ptx::cp_async_commit_group();
    ahead.next();
  };
  for (int stage = 0; stage < kStages - 1; ++stage) fill_next(stage);

  const Slider<Math> slider(p, pass, share.instance, share.first_channel);
  bool finite = true;
#pragma unroll 1
  for (int stage = 0; walk.left > 0; walk.next(), stage = (stage + 1) % kStages) {
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
    fill_next((stage + kStages - 1) % kStages);
    finite &= slider.run(windows + stage * kWindowBytes, staged, write, walk);
  }
  __syncthreads();
  if (!__all_sync(ptx::kAllLanes, finite))
    redo<Element>(afresh(arguments.problem), afresh(arguments.pass), ptx::kept(splits));
}

}  // namespace seqops::conv::toeplitz

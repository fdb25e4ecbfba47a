// A depthwise pass on tensor cores, forward or transposed.
#include "conv/kernels/toeplitz_redo.cuh"
#include "conv/kernels/toeplitz_slider.cuh"

namespace seqops::conv::toeplitz {
namespace {

constexpr int kStages = 3, kSharedBytes = kStages * kWindowBytes + kTileBytes;

// Not inlined, or it would cost the main loop registers.
template <class Element>
__device__ __noinline__ void redo(const Problem& p, const Pass& pass, int splits) {
  const Share share(p, splits, ptx::kept(blockIdx.x));
  const Side& write = pass.transposed ? p.input : p.output;
  redo_pass<Element>(p, pass, write, share.instance, share.warp_channel(),
                     Walk(p, write.steps, share, splits));
}

template <class Math>
__global__ __launch_bounds__(kThreads,
                             2) void toeplitz_convolution(const __grid_constant__ Problem p,
                                                          const __grid_constant__ Pass pass,
                                                          int splits) {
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
    redo<Element>(afresh(p), afresh(pass), ptx::kept(splits));
}

}  // namespace

void run(const Problem& p, const Pass& pass, cudaStream_t stream) {
  require_aligned_channels(p, pass, 2 * kPairs);
  const int64_t columns = int64_t(p.instances) * ceil_div(p.input.channels, kChannels);
  const int64_t tiles =
      int64_t(p.rows) * tile_count((pass.transposed ? p.input : p.output).steps, p.dilation);
  const int splits =
      std::clamp<int64_t>(2 * device_attribute(cudaDevAttrMultiProcessorCount) / columns, 1, tiles);
  launch(p.format == Format::kFloat16 ? toeplitz_convolution<Float16Math>
                                      : toeplitz_convolution<Bfloat16Math>,
         {grid_size(columns * splits), kThreads, kSharedBytes}, stream, p, pass, splits);
}

}  // namespace seqops::conv::toeplitz

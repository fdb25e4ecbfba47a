#include "rnn/input_gemm.h"

#include <utility>

namespace seqops::rnn {
namespace {

class InputGemm {
 public:
  InputGemm(const Problem& p, const InputFactors& factors, const InputSchedule& schedule,
            uint32_t* counters, Stream& stream)
      : stream_(stream),
        kernel_{"rnn/kernels/input_gemm.cuh",
                instantiation("rnn::multiply_inputs", element_name(p.format))} {
    const int columns = p.directions * schedule.width;
    const Panels positions{schedule.panel_rows(), schedule.panel_steps};
    arguments_ = {
        stream.tensor_map(factors.x, p.format, {1, p.rows, p.steps, factors.inputs}, positions),
        stream.tensor_map(factors.w_ih, p.format, {1, factors.inputs, 1, columns},
                          {kStageInputs, 1}),
        stream.tensor_map(factors.gates, p.format, {1, p.rows, p.steps, columns}, positions),
        schedule,
        p.reverse,
        counters};
  }

  // For the jobs from the last launch's up to `end_job`.
  void launch(Grid grid, int64_t end_job) {
    grid.threads = kInputThreads, grid.shared_bytes = kInputSharedBytes;
    arguments_.first_job = std::exchange(arguments_.end_job, grid_size(end_job));
    stream_.launch(kernel_, grid, arguments_);
  }

 private:
  Stream& stream_;
  Kernel kernel_;
  InputArguments arguments_;
};

// A panel that is only partly in the sequence comes first for a direction that runs backwards.
Progress progress_of(const InputSchedule& all, uint32_t* counters) {
  return {counters, all.chunk_panels * all.panel_steps, int(all.chunk_panels * all.panel_jobs()),
          all.panels() * all.panel_steps - all.steps};
}

}  // namespace

void run_with_input_gemm(const Cell& cell, Problem p, const InputFactors& factors,
                         const Overrides& overrides, Stream& stream) {
  const Device& device = stream.device();
  if (!device.architecture().has_wgmma()) throw std::runtime_error(kLoweredForHopper);
  if (p.instances != 1) throw std::runtime_error("the input's GEMM takes one instance");
  uint32_t* counters = reinterpret_cast<uint32_t*>(p.workspace);
  p.workspace += kCounterBytes, p.workspace_bytes -= kCounterBytes;
  const Plan* pass = only_plan(p, device, overrides);
  const InputPlan plan = plan_inputs(p, factors.inputs, p.steps, pass, device);
  const auto pass_alone = [&] {
    // With a single chunk, so that the pass has one kernel for every length.
    if (plan.idle_blocks) p.progress = {counters, p.steps};
    run_layers(cell, p, overrides, stream);
  };
  const auto both = [&] {
    InputGemm gemm(p, factors, plan.schedule, counters, stream);
    stream.fill(counters, 0, kCounterBytes);
    if (plan.idle_blocks == 0) {
      gemm.launch({device.multiprocessors}, plan.schedule.jobs());
      return pass_alone();
    }
    p.progress = progress_of(plan.schedule, counters);
    run_persistent(cell, p, *pass, stream, [&](Grid& of_pass) {
      // With the pass's clusters, the first launch keeps the second off the places that they need.
      gemm.launch({.blocks = of_pass.blocks, .cluster = of_pass.cluster}, plan.head_jobs);
      gemm.launch({.blocks = plan.idle_blocks, .starts_early = true}, plan.schedule.jobs());
      of_pass.starts_early = true;
    });
  };
  stream.by_length(factors.x != nullptr, both, pass_alone);
}

}  // namespace seqops::rnn

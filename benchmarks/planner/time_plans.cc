// Runs a sample's plan, as in training.
#include "host/modules.h"
#include "rnn/launchers.h"
#include "samples.h"

namespace seqops::rnn {
namespace {

constexpr int64_t kBufferBytes = int64_t(1) << 30;
constexpr float kCyclesPerMillisecond = 1.755e6;

// The values do not matter, so all shapes share the same zeros in `memory`.
void run(const Sample& sample, uintptr_t memory, Stream& stream) {
  const auto buffer = [&](int index) {
    return reinterpret_cast<char*>(memory + index * kBufferBytes);
  };
  Problem p{sample.shape, sample.steps};
  const int64_t state = int64_t(p.layers()) * p.rows * p.units;
  p.weights = buffer(0), p.gates_in = p.gates_out = buffer(1), p.extra_in = p.extra_out = buffer(2);
  p.h_prev = buffer(3), p.y = buffer(4);
  p.x = p.inputs ? buffer(4) + kBufferBytes / 2 : nullptr, p.input_weights = buffer(0);
  p.workspace = buffer(5), p.workspace_bytes = kBufferBytes;
  p.h_out = reinterpret_cast<float*>(buffer(6)), p.bias_gradient = p.h_out + 2 * state;
  const std::string cell = p.gates == kLstm.gates ? "lstm" : p.gates == kGru.gates ? "gru" : "rnn";
  if (cell == "lstm") p.c_out = p.h_out + state;
  run_plan(cell_named(cell, p.format), p, sample.plan, stream);
}

CUdeviceptr zeros(int64_t bytes) {
  CUdeviceptr memory;
  SEQOPS_CHECKED(cuMemAlloc, &memory, bytes);
  SEQOPS_CHECKED(cuMemsetD8, memory, 0, bytes);
  return memory;
}

}  // namespace

void compile_ahead(const std::vector<Sample>& samples) {
  std::vector<Kernel> kernels;
  Stream stream = Stream::dry_run(samples.at(0).device, kernels);
  for (const Sample& sample : samples) run(sample, kBufferBytes, stream);
  compile_all(kernels, stream.device().target);
}

// The first run loads the kernel, and keeps the GPU busy while the second is launched.
float time_cycles(const Sample& sample) {
  static const CUdeviceptr memory = zeros(7 * kBufferBytes);
  Stream stream(sample.device, nullptr);
  CUevent events[2];
  for (CUevent& event : events) {
    run(sample, memory, stream);
    SEQOPS_CHECKED(cuEventCreate, &event, 0);
    SEQOPS_CHECKED(cuEventRecord, event, nullptr);
  }
  float milliseconds;
  SEQOPS_CHECKED(cuEventSynchronize, events[1]);
  SEQOPS_CHECKED(cuEventElapsedTime, &milliseconds, events[0], events[1]);
  for (const CUevent event : events) SEQOPS_CHECKED(cuEventDestroy, event);
  return milliseconds * kCyclesPerMillisecond;
}

}  // namespace seqops::rnn

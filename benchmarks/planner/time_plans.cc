#include <cmath>
#include <random>

#include "rnn/launchers.h"
#include "samples.h"

namespace seqops::rnn {
namespace {

constexpr int64_t kBufferBytes = int64_t(1) << 30;
constexpr float kCyclesPerMillisecond = 1.755e6;

char* buffer() {
  void* data;
  check(cudaMalloc(&data, kBufferBytes), "allocating");
  check(cudaMemset(data, 0, kBufferBytes), "clearing");
  return static_cast<char*>(data);
}

// For training. The values do not matter, so all shapes share the same zeros.
Problem problem_for(const Shape& shape) {
  static char *const weights = buffer(), *const gates = buffer(), *const extra = buffer(),
                     *const h_prev = buffer(), *const y = buffer(), *const workspace = buffer();
  static float* const states = reinterpret_cast<float*>(buffer());
  const int64_t state = int64_t(shape.layers()) * shape.rows * shape.units;
  Problem p{shape};
  p.options = {false, INFINITY};
  p.weights = weights, p.gates_in = p.gates_out = gates, p.extra_in = p.extra_out = extra;
  p.h_prev = h_prev, p.y = y;
  p.h_out = states, p.bias_gradient = states + 2 * state;
  if (shape.cell == CellKind::kLstm) p.c_out = states + state;
  p.workspace = workspace, p.workspace_bytes = kBufferBytes;
  return p;
}

// The first run loads the kernel, and keeps the GPU busy while the second is launched.
float time_cycles(const Shape& shape, const Plan& plan) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) {
    const Problem p = problem_for(shape);
    plan.scope == Scope::kStreamed ? run_streamed(p, current_device(), nullptr)
                                   : run_persistent(p, plan, nullptr);
    check(cudaEventCreate(&event), "making an event");
    check(cudaEventRecord(event), "recording an event");
  }
  float milliseconds;
  check(cudaEventSynchronize(events[1]), "running a plan");
  check(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "reading the time");
  for (const cudaEvent_t event : events) cudaEventDestroy(event);
  return milliseconds * kCyclesPerMillisecond;
}

// With as many steps as take 0.1 or 0.3 ms, so that the start's cost can be told from a step's.
Shape random_shape(std::mt19937& random) {
  const auto one_of = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  using enum Format;
  using enum CellKind;
  Shape shape{one_of({kLstm, kLstm, kLstm, kGru, kGru, kElman}),
              one_of({kBfloat16, kBfloat16, kFloat16, kTensorFloat32, kTensorFloat32, kFloat32}),
              one_of({false, true}),
              1,
              one_of({1, 3, 8, 16, 24, 32, 48, 64, 100, 128, 256, 512, 1024}),
              100,
              one_of({1, 1, 2}),
              one_of({32, 64, 96, 128, 200, 256, 320, 384, 512, 656, 768, 1024, 1280, 1536, 2048})};
  const float step = choose_plan(shape, current_device(), kBufferBytes, {}).cycles / shape.steps;
  shape.steps = std::max(8, int(one_of({0.1f, 0.3f, 0.3f}) * kCyclesPerMillisecond / step));
  return shape;
}

// The best few of each scope by their estimates, and a few more that are not far behind.
std::vector<Plan> likely_plans(const Shape& shape, std::mt19937& random) {
  const Device& device = current_device();
  const float best = choose_plan(shape, device, kBufferBytes, {}).cycles;
  std::vector<Plan> likely;
  if (estimate_streamed_cycles(shape, device) < 3 * best) likely.push_back({Scope::kStreamed});
  for (const char* scope : {"block", "cluster", "grid"}) {
    std::vector<Plan> plans = all_plans(shape, device, kBufferBytes, {scope});
    std::ranges::sort(plans, {}, &Plan::cycles);
    if (plans.empty() || plans[0].cycles > 3 * best) continue;
    const float limit = 1.5f * plans[0].cycles;
    std::erase_if(plans, [&](const Plan& plan) { return plan.cycles > limit; });
    const int first = std::min<int>(plans.size(), plans[0].cycles < 1.3f * best ? 10 : 3);
    likely.insert(likely.end(), plans.begin(), plans.begin() + first);
    std::sample(plans.begin() + first, plans.end(), std::back_inserter(likely), first / 2, random);
  }
  return likely;
}

}  // namespace

std::vector<Sample> time_plans(int shapes) {
  std::mt19937 random;
  std::vector<Sample> samples;
  for (int i = 0; i < shapes; ++i) {
    const Shape shape = random_shape(random);
    for (const Plan& plan : likely_plans(shape, random))
      samples.push_back({shape, current_device(), plan, time_cycles(shape, plan)});
  }
  return samples;
}

}  // namespace seqops::rnn

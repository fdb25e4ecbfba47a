// Picks the shapes and plans to time.
#include <random>

#include "samples.h"

namespace seqops::rnn {
namespace {

Shape random_shape(std::mt19937& random) {
  const auto one_of = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  using enum Format;
  const CellCounts cell = one_of({kLstm, kLstm, kLstm, kGru, kGru, kElman});
  return {cell.gates,
          cell.biases,
          one_of({kBfloat16, kBfloat16, kFloat16, kTensorFloat32, kTensorFloat32, kFloat32}),
          one_of({false, true}),
          1,
          one_of({1, 3, 8, 16, 24, 32, 48, 64, 100, 128, 256, 512, 1024, 4096}),
          one_of({1, 1, 2}),
          one_of({16, 40, 64, 96, 128, 200, 256, 320, 384, 512, 656, 768, 1024, 1280, 1536, 2048})};
}

int64_t workspace_for(const Shape& shape) {
  return shape.inputs ? INT64_MAX : full_workspace_bytes(shape);
}

// The best few of each scope by their estimates, and a few more that are not far behind.
std::vector<Plan> likely_plans(const Shape& shape, const Device& device, float best,
                               std::mt19937& random) {
  std::vector<Plan> likely;
  for (const std::string_view scope : kScopeNames) {
    if (shape.inputs && scope != "fused") continue;
    std::vector<Plan> plans = all_plans(shape, device, workspace_for(shape), {std::string(scope)});
    std::ranges::stable_sort(plans, {}, &Plan::cycles);
    if (plans.empty() || plans[0].cycles > 2 * best) continue;
    const float limit = 1.4f * plans[0].cycles;
    std::erase_if(plans, [&](const Plan& plan) { return plan.cycles > limit; });
    const int first = std::min<int>(plans.size(), plans[0].cycles < 1.3f * best ? 5 : 1);
    likely.insert(likely.end(), plans.begin(), plans.begin() + first);
    std::sample(plans.begin() + first, plans.end(), std::back_inserter(likely), first, random);
  }
  return likely;
}

}  // namespace

std::vector<Sample> draw_samples(int seed, const Device& device) {
  std::mt19937 random(seed);
  Shape shape = random_shape(random);
  while (int64_t(shape.rows) * shape.directions * shape.units > 1 << 21)
    shape = random_shape(random);
  // Half the forward passes that fit the fused kernel get it.
  Shape fused = shape;
  fused.may_fuse = true;
  if (!shape.backward) fused.saves = true, fused.inputs = 16 << random() % 5;
  const bool fits = !fused_plans(fused, device, INT64_MAX, {}).empty();
  if (fits && (shape.backward || random() % 2)) shape = fused;
  const float best = choose_plan(shape, device, workspace_for(shape), {}).cycles;
  const std::vector<Plan> plans = likely_plans(shape, device, best, random);
  // With two lengths, the start's cost can be told from a step's.
  const int longer = std::clamp(int(1e6f / best * kPlannedSteps), 16, 512);
  std::vector<Sample> samples;
  for (const int steps : {longer / 4, longer}) {
    for (const Plan& plan : plans) samples.push_back({shape, steps, device, plan});
  }
  return samples;
}

}  // namespace seqops::rnn

#include <bit>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <span>

#include "samples.h"

namespace seqops::rnn {
namespace {

constexpr int kCosts = sizeof(Costs) / sizeof(float);
using Values = std::array<float, kCosts>;

float estimate(const Sample& s, int steps, const Costs& costs) {
  return estimate_cycles(s.plan, s.shape, s.device, steps, costs);
}

template <class Function>
void each_shape(const std::vector<Sample>& samples, Function function) {
  for (auto first = samples.begin(); first != samples.end();) {
    const auto last = std::find_if(first, samples.end(), [&](const Sample& s) {
      return s.shape != first->shape || s.steps != first->steps;
    });
    function(std::span(first, last));
    first = last;
  }
}

// An error that all of a shape's plans share changes no choice, and one in a slow plan seldom does.
// Both count for less.
std::vector<double> errors(const std::vector<Sample>& samples, const Values& values) {
  const Costs costs = std::bit_cast<Costs>(values);
  std::vector<double> found;
  each_shape(samples, [&](std::span<const Sample> plans) {
    const float best = std::ranges::min(plans, {}, &Sample::cycles).cycles;
    const auto weight = [&](const Sample& s) { return best / s.cycles; };
    double shared = 0, total = 0;
    for (const Sample& s : plans) {
      found.push_back(std::log(estimate(s, s.steps, costs) / s.cycles));
      shared += weight(s) * found.back(), total += weight(s);
    }
    double* error = &found[found.size() - plans.size()];
    for (const Sample& s : plans) *error = weight(s) * (*error - 0.7 * shared / total), ++error;
  });
  return found;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.);
}

// One damped Gauss-Newton step on the logarithms of the values, which so stay positive.
Values improve(const std::vector<Sample>& samples, Values values) {
  constexpr double kNudge = 0.01, kDamping = 0.5;
  const std::vector<double> now = errors(samples, values);
  std::vector<std::vector<double>> jacobian;
  for (int i = 0; i < kCosts; ++i) {
    Values nudged = values;
    nudged[i] *= std::exp(kNudge);
    jacobian.push_back(errors(samples, nudged));
    for (size_t s = 0; s < now.size(); ++s) jacobian[i][s] = (jacobian[i][s] - now[s]) / kNudge;
  }
  double system[kCosts][kCosts + 1];
  for (int i = 0; i < kCosts; ++i) {
    for (int j = 0; j < kCosts; ++j)
      system[i][j] = dot(jacobian[i], jacobian[j]) + kDamping * (i == j);
    system[i][kCosts] = -dot(jacobian[i], now);
  }
  for (int pivot = 0; pivot < kCosts; ++pivot) {
    for (int i = 0; i < kCosts; ++i) {
      const double factor = i == pivot ? 0 : system[i][pivot] / system[pivot][pivot];
      for (int j = 0; j <= kCosts; ++j) system[i][j] -= factor * system[pivot][j];
    }
  }
  for (int i = 0; i < kCosts; ++i)
    values[i] *= std::exp(std::clamp(system[i][kCosts] / system[i][i], -0.3, 0.3));
  return values;
}

}  // namespace

Costs fit_costs(const std::vector<Sample>& samples) {
  Values values = std::bit_cast<Values>(Costs{});
  for (int step = 0; step < 40; ++step) values = improve(samples, values);
  return std::bit_cast<Costs>(values);
}

void report_regret(const char* title, const std::vector<Sample>& samples, const Costs& costs) {
  std::vector<float> regrets;
  each_shape(samples, [&](std::span<const Sample> plans) {
    const Sample chosen = std::ranges::min(
        plans, {}, [&](const Sample& s) { return estimate(s, kPlannedSteps, costs); });
    regrets.push_back(100 *
                      (chosen.cycles / std::ranges::min(plans, {}, &Sample::cycles).cycles - 1));
  });
  std::ranges::sort(regrets);
  std::fprintf(stderr,
               "%s, over %zu problems: %.1f%% slower on average, %.1f%% at the 95th percentile, "
               "%.1f%% at worst\n",
               title, regrets.size(), std::reduce(regrets.begin(), regrets.end()) / regrets.size(),
               regrets[regrets.size() * 95 / 100], regrets.back());
}

}  // namespace seqops::rnn

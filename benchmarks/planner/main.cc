// Fits the planner's costs to the times of its plans.
#include <bit>
#include <cstdio>
#include <fstream>
#include <regex>

#include "samples.h"

using namespace seqops;
using namespace seqops::rnn;

namespace {

constexpr char kUsage[] =
    "planner compile SHAPES CARD    fills the kernel cache for `time`, without a GPU\n"
    "planner time SHAPES SAMPLES    times plans for that many random shapes, into a file\n"
    "planner fit SAMPLES HEADER     prints the header with the costs that fit those times\n";

std::vector<Sample> draw(int shapes, const Device& device) {
  std::vector<Sample> samples;
  for (int seed = 0; seed < shapes; ++seed)
    std::ranges::copy(draw_samples(seed, device), std::back_inserter(samples));
  return samples;
}

void time_into(const char* path, int shapes) {
  use_first_device();
  std::vector<Sample> samples = draw(shapes, current_device());
  compile_ahead(samples);
  std::ofstream file(path, std::ios::binary);
  for (Sample& sample : samples) {
    sample.cycles = time_cycles(sample);
    file.write(reinterpret_cast<const char*>(&sample), sizeof sample).flush();
  }
}

std::vector<Sample> read_samples(const char* path) {
  std::vector<Sample> samples;
  std::ifstream file(path, std::ios::binary);
  for (Sample s; file.read(reinterpret_cast<char*>(&s), sizeof s);) samples.push_back(s);
  if (samples.empty()) throw std::runtime_error(std::string("no samples in ") + path);
  return samples;
}

// The header's values are in the order of the struct's.
void print_with(const Costs& costs, const char* header) {
  const std::regex value(R"(([={,]\s*)[\d.]+(?=[,;}]))");
  std::string rest, text;
  std::getline(std::ifstream(header), rest, '\0');
  std::smatch found;
  for (const float cost : std::bit_cast<std::array<float, sizeof costs / sizeof(float)>>(costs)) {
    if (!std::regex_search(rest, found, value))
      throw std::runtime_error("the header has too few values");
    char number[32];
    std::snprintf(number, sizeof number, "%.*f", (cost < 100) + (cost < 10) + (cost < 1), cost);
    text += found.prefix().str() + found.str(1) + number;
    rest = found.suffix();
  }
  if (std::regex_search(rest.substr(0, rest.find("\n};")), value))
    throw std::runtime_error("the header has too many values");
  std::fputs((text + rest).c_str(), stdout);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string command = count == 4 ? arguments[1] : "";
  if (command == "compile") {
    compile_ahead(draw(std::stoi(arguments[2]), card_named(arguments[3])));
  } else if (command == "time") {
    time_into(arguments[3], std::stoi(arguments[2]));
  } else if (command == "fit") {
    const std::vector<Sample> samples = read_samples(arguments[2]);
    report_regret("Present choices", samples, {});
    const Costs costs = fit_costs(samples);
    report_regret("New choices", samples, costs);
    print_with(costs, arguments[3]);
  } else {
    return std::fputs(kUsage, stderr), 2;
  }
}

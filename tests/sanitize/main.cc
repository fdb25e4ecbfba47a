// Runs the parts whose names contain one of the arguments, or else all of them.
#include <algorithm>
#include <iostream>
#include <string>

#include "parts.h"

int main(int count, char** arguments) {
  using namespace seqops;
  const std::pair<std::string, void (*)(Format)> parts[] = {
      {"dropout", dropout::masks},
      {"ctc", ctc::lattices},
      {"few-channels", conv::few_channel_layers},
      {"depthwise", conv::depthwise_layers},
      {"dense", conv::dense_layers},
      {"streamed", rnn::streamed_layers},
      {"cells", rnn::resident_cells},
      {"holdings", rnn::resident_holdings}};
  const char* formats[] = {"bf16", "f16", "tf32", "f32"};
  int finished = 0;
  for (const auto& [part, run] : parts) {
    for (int format = 0; format < 4; ++format) {
      const std::string name = part + "-" + formats[format];
      const auto names_it = [&](const char* word) { return name.find(word) != name.npos; };
      if (count > 1 && std::none_of(arguments + 1, arguments + count, names_it)) continue;
      run(Format(format));
      check(cudaDeviceSynchronize(), name.c_str());
      std::cout << "ran " << name << std::endl;
      ++finished;
    }
  }
  return finished == 0;
}

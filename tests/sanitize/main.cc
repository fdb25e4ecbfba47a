// Runs the part that its argument names. Without one it lists them.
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
      {"cells", rnn::persistent_cells},
      {"holdings", rnn::persistent_holdings}};
  const char* formats[] = {"bf16", "f16", "tf32", "f32"};
  const std::string wanted = count > 1 ? arguments[1] : "";
  bool found = wanted == "false-alarm";
  if (found) false_alarm();
  for (const auto& [part, run] : parts) {
    for (int format = 0; format < 4; ++format) {
      const std::string name = part + "-" + formats[format];
      if (wanted.empty()) std::cout << name << "\n";
      if (name == wanted) run(Format(format)), found = true;
    }
  }
  if (found) check(cudaDeviceSynchronize(), wanted.c_str());
  return !found && !wanted.empty();
}

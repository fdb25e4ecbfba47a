// `sanitize TOOL PART` runs one part, compiled for that tool. Without arguments it lists the parts.
#include <functional>
#include <iostream>
#include <map>

#include "parts.h"

int main(int count, char** arguments) {
  using namespace seqops;
  const std::pair<std::string, void (*)(Format, Stream&)> kinds[] = {
      {"gemms", rnn::persistent_gemms},
      {"backward-cells", rnn::backward_cells},
      {"forward-cells", rnn::forward_cells},
      {"compact", rnn::compact_layers},
      {"pairs", rnn::pairs},
      {"streamed", rnn::streamed_layers},
      {"wide", rnn::wide_layers},
      {"fused", rnn::fused_layers},
      {"input-gemm", rnn::input_gemms},
      {"weight-gradients", rnn::weight_gradients},
      {"generated", scan::generated_cells},
      {"dense", conv::dense_layers},
      {"narrow", conv::narrow_layers},
      {"depthwise", conv::depthwise_layers},
      {"channels-first", conv::channels_first_layers},
      {"few-channels", conv::few_channel_layers},
      {"ctc", ctc::lattices},
      {"beam-search", decode::searches},
      {"dropout", dropout::masks}};
  const char* formats[] = {"bf16", "f16", "tf32", "f32"};
  std::map<std::string, std::function<void(Stream&)>> parts{{"false-alarm", false_alarm}};
  for (const auto& [kind, run] : kinds) {
    for (int format = 0; format < 4; ++format) {
      const std::string name = kind + "-" + formats[format];
      parts[name] = std::bind_front(run, Format(format));
      if (count == 1) std::cout << name << "\n";
    }
  }
  if (count == 1) return 0;
  if (count != 3 || !parts.contains(arguments[2])) return std::cerr << "no such part\n", 2;

  use_first_device();
  Device device = current_device();
  device.target.for_racecheck = std::string(arguments[1]) == "racecheck";
  Stream stream(device, nullptr);
  parts[arguments[2]](stream);
  check(SEQOPS_DRIVER(cuCtxSynchronize)(), arguments[2]);
}

// The convolution handlers, which jax_seqops/_conv/kernels.py calls.
#include "conv/launchers.h"
#include "host/handler.h"

namespace seqops::conv {
namespace {

Side side_of(const Buffer<AnyFloat>& data, const In<int32_t>& lengths) {
  return {data.data(), int(data.size(1)), int(data.size(2)), lengths.data()};
}

// `x` is either side.
Problem problem_of(const Call& call, const In<AnyFloat>& x, Side input, Side output,
                   const In<int32_t>& starts) {
  return {.format = x.format(call.integer("exact")),
          .instances = int(x.instances()),
          .rows = int(x.rows()),
          .taps = int(call.integer("taps")),
          .stride = int(call.integer_or("stride", 1)),
          .dilation = int(call.integer("dilation")),
          .padding = int(call.integer("padding")),
          .groups = int(call.integer("bands")),  // as released programs name it
          .input = input,
          .output = output,
          .starts = starts.data()};
}

Activation activation_of(const Call& call) {
  const std::string_view name = call.text_or_empty("activation");
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "") return Activation::kNone;
  throw std::runtime_error("no activation is named " + std::string(name));
}

template <void (*kRun)(const Problem&, const Pass&, Stream&)>
void pass(const Call& call, In<AnyFloat> x, In<int32_t> input_lengths, In<int32_t> output_lengths,
          In<int32_t> starts, In<AnyFloat> weights, In<float> bias, Out<AnyFloat> y,
          Out<AnyFloat> before_activation) {
  const bool transposed = call.integer("transposed");
  const Buffer<AnyFloat>&read = x, &written = y;
  kRun(problem_of(call, x, side_of(transposed ? written : read, input_lengths),
                  side_of(transposed ? read : written, output_lengths), starts),
       {transposed, weights.data(), bias.data(), activation_of(call), before_activation.data()},
       call.stream);
}

void dense_weights(const Call& call, In<AnyFloat> x, In<int32_t> input_lengths,
                   In<int32_t> output_lengths, In<int32_t> starts, In<AnyFloat> dy,
                   Out<float> sums) {
  dense_weight_sums(
      problem_of(call, x, side_of(x, input_lengths), side_of(dy, output_lengths), starts),
      {int(sums.size(0)), sums.data()}, call.stream);
}

void depthwise_weights(const Call& call, In<AnyFloat> x, In<int32_t> input_lengths,
                       In<int32_t> output_lengths, In<int32_t> starts, In<AnyFloat> dy,
                       In<AnyFloat> weights, std::optional<In<float>> bias, Out<float> sums,
                       Out<AnyFloat> dx) {
  const Pass forward{false, weights.data(), bias ? bias->data() : nullptr, activation_of(call)};
  depthwise_gradients(
      {problem_of(call, x, side_of(x, input_lengths), side_of(dy, output_lengths), starts),
       {int(sums.size(0)), sums.data()},
       {forward, dx.data()}},
      call.stream);
}

}  // namespace

Handlers handlers() {
  return {{"conv_dense", handler_for<pass<run_dense>>()},
          {"conv_depthwise", handler_for<pass<run_depthwise>>()},
          {"conv_shallow", handler_for<pass<run_shallow>>()},
          {"conv_windows", handler_for<pass<run_im2col>>()},
          {"conv_dense_weights", handler_for<dense_weights>()},
          {"conv_depthwise_weights", handler_for<depthwise_weights>()}};
}

}  // namespace seqops::conv

// The convolution handlers, which jax_seqops/_conv/kernels.py calls.
#include "conv/launchers.h"
#include "host/handler.h"

namespace seqops::conv {
namespace {

Side side_of(const Buffer<AnyFloat>& data, const In<int32_t>& lengths, bool channels_first) {
  return {data.data(), int(data.size(1 + channels_first)), int(data.size(2 - channels_first)),
          lengths.data(), channels_first};
}

// `x` is the side that the call reads first, which is the output side if `transposed`.
Problem problem_of(const Call& call, const In<AnyFloat>& x, const Buffer<AnyFloat>& other,
                   const In<int32_t>& input_lengths, const In<int32_t>& output_lengths,
                   const In<int32_t>& starts, bool transposed = false) {
  const Buffer<AnyFloat>& read = x;
  return {.format = x.format(call.integer("exact")),
          .instances = int(x.instances()),
          .rows = int(x.rows()),
          .taps = int(call.integer("taps")),
          .stride = int(call.integer_or("stride", 1)),
          .dilation = int(call.integer("dilation")),
          .padding = int(call.integer("padding")),
          // Released programs name the groups "bands".
          .groups = int(call.integer(call.has("groups") ? "groups" : "bands")),
          .input = side_of(transposed ? other : read, input_lengths,
                           call.integer_or("input_channels_first", 0)),
          .output = side_of(transposed ? read : other, output_lengths,
                            call.integer_or("output_channels_first", 0)),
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
  kRun(problem_of(call, x, y, input_lengths, output_lengths, starts, transposed),
       {transposed, weights.data(), bias.data(), activation_of(call), before_activation.data()},
       call.stream);
}

void dense_weights(const Call& call, In<AnyFloat> x, In<int32_t> input_lengths,
                   In<int32_t> output_lengths, In<int32_t> starts, In<AnyFloat> dy,
                   Out<float> sums) {
  dense_weight_sums(problem_of(call, x, dy, input_lengths, output_lengths, starts),
                    {int(sums.size(0)), sums.data()}, call.stream);
}

void depthwise_weights(const Call& call, In<AnyFloat> x, In<int32_t> input_lengths,
                       In<int32_t> output_lengths, In<int32_t> starts, In<AnyFloat> dy,
                       In<AnyFloat> weights, std::optional<In<float>> bias, Out<float> sums,
                       Out<AnyFloat> dx) {
  const Pass forward{false, weights.data(), bias ? bias->data() : nullptr, activation_of(call)};
  depthwise_gradients({problem_of(call, x, dy, input_lengths, output_lengths, starts),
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

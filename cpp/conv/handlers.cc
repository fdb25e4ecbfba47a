// The convolution handlers. jax_seqops/_conv/kernels.py gives their buffers in the same order.
#include "conv/problem.h"
#include "host/call.h"

namespace seqops::conv {
namespace {

// Operands 1 to 3 are always the two sides' lengths and the starts.
Problem read_problem(const Call& call, const Tensor& input, const Tensor& output) {
  const auto side = [&](const Tensor& tensor, int lengths) {
    return Side{tensor.data(), int(tensor.size(1)), int(tensor.size(2)),
                call.operand(lengths).data<int32_t>()};
  };
  return {.format = input.format(call.integer("exact")),
          .instances = int(input.instances()),
          .rows = int(input.rows()),
          .taps = int(call.integer("taps")),
          .stride = call.has("stride") ? int(call.integer("stride")) : 1,
          .dilation = int(call.integer("dilation")),
          .padding = int(call.integer("padding")),
          .groups = int(call.integer("bands")),
          .input = side(input, 1),
          .output = side(output, 2),
          .starts = call.operand(3).data<int32_t>()};
}

Activation activation_named(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  return name == "gelu" ? Activation::kGelu : Activation::kNone;
}

template <void (*kRun)(const Problem&, const Pass&, cudaStream_t)>
void run_pass(const Call& call) {
  const Pass pass{.transposed = bool(call.integer("transposed")),
                  .weights = call.operand(4).data(),
                  .bias = call.operand(5).data<float>(),
                  .activation = activation_named(call.text("activation")),
                  .before_activation = call.result(1).data()};
  const Tensor read = call.operand(0), written = call.result(0);
  kRun(pass.transposed ? read_problem(call, written, read) : read_problem(call, read, written),
       pass, call.stream);
}

WeightSums read_sums(const Call& call) {
  return {int(call.result(0).size(0)), call.result(0).data<float>()};
}

void dense_weights(const Call& call) {
  dense_weight_sums(read_problem(call, call.operand(0), call.operand(4)), read_sums(call),
                    call.stream);
}

void depthwise_weights(const Call& call) {
  InputGradient input{{.weights = call.operand(5).data()}, call.result(1).data()};
  if (call.has("activation")) {
    input.pass.bias = call.operand(6).data<float>();
    input.pass.activation = activation_named(call.text("activation"));
  }
  depthwise_gradients(read_problem(call, call.operand(0), call.operand(4)), read_sums(call), input,
                      call.stream);
}

}  // namespace
}  // namespace seqops::conv

SEQOPS_DEFINE_HANDLER(seqops_conv_dense, seqops::conv::run_pass<seqops::conv::run_dense>);
SEQOPS_DEFINE_HANDLER(seqops_conv_depthwise, seqops::conv::run_pass<seqops::conv::run_depthwise>);
SEQOPS_DEFINE_HANDLER(seqops_conv_shallow, seqops::conv::run_pass<seqops::conv::run_shallow>);
SEQOPS_DEFINE_HANDLER(seqops_conv_windows, seqops::conv::run_pass<seqops::conv::run_im2col>);
SEQOPS_DEFINE_HANDLER(seqops_conv_dense_weights, seqops::conv::dense_weights);
SEQOPS_DEFINE_HANDLER(seqops_conv_depthwise_weights, seqops::conv::depthwise_weights);

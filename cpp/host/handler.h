// Makes XLA handlers of a function `void run(const Call&, In<...>..., Out<...>...)`.
//
// XLA calls the initialise stage of every custom call before it executes any. That is when kernels
// are compiled and loaded: the execute stage may be under graph capture, and loading a module can
// wait for a collective that another device has yet to join.
#pragma once

#include <map>
#include <span>

#include "host/call.h"

namespace seqops {

struct Handler {
  XLA_FFI_Handler *initialize, *execute;
};

using Handlers = std::map<std::string, Handler>;

// The kernels that calls with the override `list_kernels` would have launched, since the last time.
std::vector<Kernel> take_listed_kernels();

namespace handling {

using Stage = ffi::ExecutionStage;

// What is checked or filled alike in all calls.
struct BufferInfo {
  ffi::AnyBuffer buffer;
  bool is_result, is_any_float;
};
using BufferInfos = std::vector<BufferInfo>;

ffi::Error run_stage(Stage stage, ffi::Context context, const Attributes& attributes,
                     std::span<const BufferInfo> buffers,
                     const std::function<void(const Call&, LeadingAxes)>& run);

// The initialise stage comes before every execution, even one that only replays a graph. This calls
// `initialize` only if the thread has not seen such a call succeed, and is many times quicker.
XLA_FFI_Error* once_per_signature(XLA_FFI_CallFrame* frame, const ffi::Ffi& initialize);

// How each kind of parameter is declared to XLA, and what XLA gives for it.
template <class Parameter>
struct Declaration;

template <class T>
struct Declaration<In<T>> {
  using Given = In<T>;
  static auto add_to(auto&& binding) { return std::move(binding).template Arg<In<T>>(); }
  static void list(const Given& given, BufferInfos& all) {
    all.push_back({given.buffer, false, std::is_void_v<T>});
  }
  static In<T> with(const Given& given, LeadingAxes axes) { return {{given.buffer, axes}}; }
};

template <class T>
struct Declaration<std::optional<In<T>>> {
  using Given = std::optional<In<T>>;
  static auto add_to(auto&& binding) { return std::move(binding).template OptionalArg<In<T>>(); }
  static void list(const Given& given, BufferInfos& all) {
    if (given) Declaration<In<T>>::list(*given, all);
  }
  static Given with(const Given& given, LeadingAxes axes) {
    return given ? Declaration<In<T>>::with(*given, axes) : given;
  }
};

template <class T>
struct Declaration<Out<T>> {
  using Given = ffi::Result<Out<T>>;
  static auto add_to(auto&& binding) { return std::move(binding).template Ret<Out<T>>(); }
  static void list(const Given& given, BufferInfos& all) {
    all.push_back({given->buffer, true, std::is_void_v<T>});
  }
  static Out<T> with(const Given& given, LeadingAxes axes) { return {{given->buffer, axes}}; }
};

template <class Remaining>
struct Declaration<More<Remaining>> {
  using Given = Remaining;
  static auto add_to(auto&& binding) {
    if constexpr (std::is_same_v<Remaining, ffi::RemainingArgs>) {
      return std::move(binding).RemainingArgs();
    } else {
      return std::move(binding).RemainingRets();
    }
  }
  static void list(const Given& given, BufferInfos& all) {
    for (size_t i = 0; i < given.size(); ++i)
      all.push_back({with(given, {})[i].buffer, std::is_same_v<Remaining, ffi::RemainingRets>});
  }
  static More<Remaining> with(const Given& given, LeadingAxes axes) { return {given, axes}; }
};

template <class First, class... Others>
auto declare(auto&& binding) {
  if constexpr (sizeof...(Others) == 0) {
    return Declaration<First>::add_to(binding);
  } else {
    return declare<Others...>(Declaration<First>::add_to(binding));
  }
}

template <Stage kStage, class... Parameters>
const ffi::Ffi& bind(void (*run)(const Call&, Parameters...)) {
  const auto call = [run](ffi::Context context, ffi::Dictionary dictionary,
                          typename Declaration<Parameters>::Given... given) {
    BufferInfos buffers;
    buffers.reserve(sizeof...(given));
    (Declaration<Parameters>::list(given, buffers), ...);
    return run_stage(kStage, context, Attributes(dictionary), buffers,
                     [&](const Call& call, LeadingAxes axes) {
                       run(call, Declaration<Parameters>::with(given, axes)...);
                     });
  };
  return *declare<Parameters...>(ffi::Ffi::Bind<kStage>().Ctx().Attrs())
              .To(call, {ffi::Traits::kCmdBufferCompatible})
              .release();
}

}  // namespace handling

template <auto kRun>
Handler handler_for() {
  using namespace handling;
  static const ffi::Ffi &initialize = handling::bind<Stage::kInitialize>(kRun),
                        &execute = handling::bind<Stage::kExecute>(kRun);
  return {[](XLA_FFI_CallFrame* frame) { return once_per_signature(frame, initialize); },
          [](XLA_FFI_CallFrame* frame) { return execute.Call(frame); }};
}

}  // namespace seqops

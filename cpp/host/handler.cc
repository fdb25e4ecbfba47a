#include "host/handler.h"

#include <mutex>
#include <unordered_set>
#include <utility>

#include "host/modules.h"

namespace seqops {
namespace {

std::mutex listed_mutex;
std::vector<Kernel> listed_kernels;

}  // namespace

std::vector<Kernel> take_listed_kernels() {
  const std::lock_guard lock(listed_mutex);
  return std::exchange(listed_kernels, {});
}

namespace handling {
namespace {

void require_one_float_dtype(std::span<const BufferInfo> buffers) {
  const auto first = std::ranges::find(buffers, true, &BufferInfo::is_any_float);
  for (const BufferInfo& info : buffers) {
    if (info.is_any_float && info.buffer.element_count() &&
        info.buffer.element_type() != first->buffer.element_type())
      throw std::runtime_error("the data and weights of a call differ in dtype");
  }
}

// Fills every result that does not overwrite an operand with NaN, to expose unwritten elements.
void poison_results(Stream& stream, std::span<const BufferInfo> buffers) {
  for (const BufferInfo& result : buffers) {
    if (!result.is_result) continue;
    void* data = result.buffer.untyped_data();
    const bool in_place = std::ranges::any_of(buffers, [&](const BufferInfo& other) {
      return !other.is_result && other.buffer.element_count() &&
             other.buffer.untyped_data() == data;
    });
    if (!in_place) stream.fill(data, 0xff, result.buffer.size_bytes());
  }
}

Device device_for(const Attributes& attributes) {
  const std::string_view card = attributes.text_or_empty("as_card");
  Device device = card.empty() ? current_device() : current_device_as(card_named(card));
  device.target.with_delays = attributes.integer_or("delays", 0);
  return device;
}

// A hash of all that decides a call's kernels. Should two collide, or a slice's alignment call for
// another kernel, the execute stage loads what is missing.
size_t signature_of(const XLA_FFI_CallFrame& frame, const void* handler) {
  size_t hash = reinterpret_cast<size_t>(handler);
  const auto add = [&](size_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    hash ^= hash >> 32;
  };
  const auto add_bytes = [&](const void* bytes, size_t size) {
    add(std::hash<std::string_view>()({static_cast<const char*>(bytes), size}));
  };
  add(current_context());
  for (const auto buffers :
       {std::span(frame.args.args, frame.args.size), std::span(frame.rets.rets, frame.rets.size)}) {
    for (const void* raw : buffers) {
      const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(raw);
      add(buffer.dtype), add(buffer.rank);
      for (const int64_t size : std::span(buffer.dims, buffer.rank)) add(size);
    }
  }
  for (int i = 0; i < frame.attrs.size; ++i) {
    add_bytes(frame.attrs.names[i]->ptr, frame.attrs.names[i]->len);
    if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[i]);
      add_bytes(text.ptr, text.len);
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
      add_bytes(scalar.value, ffi::ByteWidth(ffi::DataType(scalar.dtype)));
    }
  }
  return hash;
}

}  // namespace

ffi::Error run_stage(Stage stage, ffi::Context context, const Attributes& attributes,
                     std::span<const BufferInfo> buffers,
                     const std::function<void(const Call&, LeadingAxes)>& run) try {
  require_one_float_dtype(buffers);
  // The first attribute keeps the name that released programs gave it.
  const LeadingAxes axes{int(attributes.integer_or("group_axes", LeadingAxes().instances)),
                         int(attributes.integer_or("part_axes", LeadingAxes().parts))};
  if (attributes.has("list_kernels")) {
    const std::lock_guard lock(listed_mutex);
    Stream stream = Stream::dry_run(card_named(attributes.text("as_card")), listed_kernels);
    run({attributes, stream}, axes);
  } else if (stage == Stage::kInitialize) {
    std::vector<Kernel> kernels;
    Stream stream = Stream::dry_run(device_for(attributes), kernels);
    run({attributes, stream}, axes);
    load_all(kernels, stream.device().target);
  } else {
    const ffi::ErrorOr<CUstream> handle = context.get<ffi::PlatformStream<CUstream>>();
    if (handle.has_error()) return handle.error();
    Stream stream(device_for(attributes), *handle);
    if (attributes.integer_or("poison", 0)) poison_results(stream, buffers);
    run({attributes, stream}, axes);
  }
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_seqops: ") + error.what());
}

XLA_FFI_Error* once_per_signature(XLA_FFI_CallFrame* frame, const ffi::Ffi& initialize) {
  const auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return initialize.Call(frame);
  thread_local std::unordered_set<size_t> done;
  size_t signature;
  try {
    signature = signature_of(*frame, &initialize);
  } catch (const std::exception&) {
    return initialize.Call(frame);  // which reports what is wrong with the driver
  }
  if (done.contains(signature)) return nullptr;
  XLA_FFI_Error* error = initialize.Call(frame);
  if (!error) done.insert(signature);
  return error;
}

}  // namespace handling
}  // namespace seqops

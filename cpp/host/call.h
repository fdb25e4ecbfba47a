// One FFI call as a handler sees it: its attributes, and the stream for its work.
#pragma once

#include "host/buffers.h"

namespace seqops {

class Attributes {
 public:
  explicit Attributes(ffi::Dictionary dictionary) : dictionary_(dictionary) {}

  bool has(std::string_view name) const { return dictionary_.contains(name); }
  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  float real(std::string_view name) const { return get<float>(name); }
  std::string_view text(std::string_view name) const { return get<std::string_view>(name); }

  // For attributes that earlier releases left out, and for overrides, which only tests set.
  int64_t integer_or(std::string_view name, int64_t otherwise) const {
    return has(name) ? integer(name) : otherwise;
  }
  std::string_view text_or_empty(std::string_view name) const {
    return has(name) ? text(name) : "";
  }

 private:
  template <class T>
  T get(std::string_view name) const {
    const ffi::ErrorOr<T> found = dictionary_.get<T>(name);
    if (found.has_error()) throw std::runtime_error(found.error().message());
    return found.value();
  }

  ffi::Dictionary dictionary_;
};

struct Call : Attributes {
  Stream& stream;
};

}  // namespace seqops

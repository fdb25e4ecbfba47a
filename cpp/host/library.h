// A shared library that is opened at run time, so that one build serves every version of CUDA.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace seqops {

// It is never closed.
class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <class Pointer>
  Pointer function(const char* name) const {
    void* found = dlsym(handle_, name);
    if (!found) throw std::runtime_error(dlerror());
    return reinterpret_cast<Pointer>(found);
  }

 private:
  void* handle_;
};

}  // namespace seqops

// A table that computes each value once, for any number of threads.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>

namespace seqops {

// Only threads that want the same key wait for each other. Values stay where they are for good.
template <class Key, class Value>
class Memo {
 public:
  // `key` may be anything that compares with a Key, such as a tuple of references. If `make`
  // throws, the next caller tries again.
  template <class Like, class Make>
  const Value& get(const Like& key, Make make) {
    Entry& entry = entry_for(key);
    if (!entry.ready) {
      const std::lock_guard lock(entry.making);
      if (!entry.ready) entry.value = make(), entry.ready = true;
    }
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex making;
    std::atomic<bool> ready = false;
    std::optional<Value> value;
  };

  template <class Like>
  Entry& entry_for(const Like& key) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    const std::lock_guard lock(mutex_);
    return entries_[Key(key)];
  }

  std::shared_mutex mutex_;
  std::map<Key, Entry, std::less<>> entries_;
};

}  // namespace seqops

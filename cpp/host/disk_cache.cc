// An entry is a file named after the hash of its key. It holds a checksum of the rest, the whole
// key, the symbol and the log, each ended by a zero byte, and then the image.
#include "host/disk_cache.h"

#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>

namespace seqops::disk_cache {
namespace {

namespace fs = std::filesystem;

std::string hash_of(const std::string& bytes) {
  return std::to_string(std::hash<std::string>()(bytes));
}

std::string entry_of(const std::string& key, const Cubin& cubin) {
  const std::string rest = key + '\0' + cubin.symbol + '\0' + cubin.log + '\0' + cubin.image;
  return hash_of(rest) + '\0' + rest;
}

std::optional<Cubin> read(const fs::path& path, const std::string& key) {
  std::stringstream entry;
  entry << std::ifstream(path, std::ios::binary).rdbuf();
  std::string checksum, stored_key;
  Cubin cubin;
  for (std::string* field : {&checksum, &stored_key, &cubin.symbol, &cubin.log})
    std::getline(entry, *field, '\0');
  cubin.image.assign(std::istreambuf_iterator<char>(entry), {});
  if (entry.view() != entry_of(key, cubin)) return std::nullopt;
  return cubin;
}

// By a rename, so that no reader sees half an entry.
void write(const fs::path& path, const std::string& entry) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const fs::path draft = path.string() + "." + std::to_string(std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << entry;
  file.close();
  if (file) fs::rename(draft, path, error);
  fs::remove(draft, error);
}

}  // namespace

fs::path folder() {
  for (const auto& [variable, below] : {std::pair{"JAX_SEQOPS_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "/jax_seqops"},
                                        {"HOME", "/.cache/jax_seqops"}}) {
    if (const char* value = std::getenv(variable); value && *value)
      return std::string(value) + below;
  }
  return {};
}

Cubin read_or_compile(const Kernel& kernel, const Target& target) {
  const fs::path where = folder();
  if (where.empty()) return nvrtc::compile(kernel, target);
  const std::string key = nvrtc::key_of(kernel, target);
  const fs::path path = where / (hash_of(key) + ".kernel");
  if (const std::optional<Cubin> stored = read(path, key)) return *stored;
  const Cubin cubin = nvrtc::compile(kernel, target);
  write(path, entry_of(key, cubin));
  return cubin;
}

}  // namespace seqops::disk_cache

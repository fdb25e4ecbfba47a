#include "host/nvrtc.h"

#include <cstdlib>
#include <filesystem>
#include <memory>

#include "host/library.h"
#include "host/sources.h"

namespace seqops::nvrtc {
namespace {

// nvrtc.h comes only with the 90 MB library, which the build can do without.
struct Api {
  using Program = struct OpaqueProgram*;
  using Strings = const char* const*;
  Library library;

#define SEQOPS_NVRTC(name, ...) \
  int (*name)(__VA_ARGS__) = library.function<int (*)(__VA_ARGS__)>("nvrtc" #name)
  SEQOPS_NVRTC(Version, int*, int*);
  SEQOPS_NVRTC(GetNumSupportedArchs, int*);
  SEQOPS_NVRTC(GetSupportedArchs, int*);
  SEQOPS_NVRTC(CreateProgram, Program*, const char*, const char*, int, Strings, Strings);
  SEQOPS_NVRTC(DestroyProgram, Program*);
  SEQOPS_NVRTC(AddNameExpression, Program, const char*);
  SEQOPS_NVRTC(CompileProgram, Program, int, Strings);
  SEQOPS_NVRTC(GetLoweredName, Program, const char*, const char**);
  SEQOPS_NVRTC(GetProgramLogSize, Program, size_t*);
  SEQOPS_NVRTC(GetProgramLog, Program, char*);
  SEQOPS_NVRTC(GetCUBINSize, Program, size_t*);
  SEQOPS_NVRTC(GetCUBIN, Program, char*);
#undef SEQOPS_NVRTC

  Installation installation;
};

std::vector<std::string> candidates{"libnvrtc.so.13", "libnvrtc.so.12"};

void check(int status) {
  if (status) throw std::runtime_error("NVRTC failed with error " + std::to_string(status));
}

Api open(const std::string& name) {
  Api api{Library(name)};
  Installation& found = api.installation;
  Dl_info where;
  found.path = dladdr(reinterpret_cast<void*>(api.Version), &where) ? where.dli_fname : name;
  check(api.Version(&found.major, &found.minor));
  int count;
  check(api.GetNumSupportedArchs(&count));
  found.architectures.resize(count);
  check(api.GetSupportedArchs(found.architectures.data()));

  // NVRTC opens this library by its bare name, which misses pip's folder unless it is open already.
  const std::string builtins =
      "libnvrtc-builtins.so." + std::to_string(found.major) + "." + std::to_string(found.minor);
  const auto beside = std::filesystem::path(found.path).replace_filename(builtins);
  Library(std::filesystem::exists(beside) ? beside.string() : builtins);
  return api;
}

Api open_first() {
  if (const char* chosen = std::getenv("JAX_SEQOPS_NVRTC"); chosen && *chosen) return open(chosen);
  std::string failures;
  for (const std::string& name : candidates) {
    try {
      return open(name);
    } catch (const std::runtime_error& error) {
      failures += (failures.empty() ? "" : "; ") + std::string(error.what());
    }
  }
  throw std::runtime_error(failures);
}

const Api& api() {
  static const Api& opened = *new Api([] {
    try {
      return open_first();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(std::string("NVRTC did not load (") + error.what() + ")");
    }
  }());
  return opened;
}

std::vector<std::string> options_for(const Target& target) {
  const char* suffix = Architecture{target.runs_on}.is_specific() ? "a" : "";
  return {"-arch=sm_" + std::to_string(target.runs_on) + suffix,
          "-DSEQOPS_ARCHITECTURE=" + std::to_string(target.code_of),
          "-DSEQOPS_WITH_DELAYS=" + std::to_string(target.with_delays),
          "-DSEQOPS_FOR_RACECHECK=" + std::to_string(target.for_racecheck),
          "-std=c++20",
          "-default-device",
          "--ptxas-options=-v"};
}

std::string source_of(const Kernel& kernel) {
  return "#include \"" + kernel.header + "\"\nusing namespace seqops;\n" + kernel.definitions;
}

}  // namespace

void look_in(std::vector<std::string> libraries) { candidates = std::move(libraries); }

const Installation& installation() { return api().installation; }

std::string key_of(const Kernel& kernel, const Target& target) {
  std::string key = "NVRTC " + std::to_string(installation().major) + "." +
                    std::to_string(installation().minor) + ", sources " + kSourcesHash + ",";
  for (const std::string& option : options_for(target)) key += " " + option;
  return key + "\n" + kernel.name + "\n" + source_of(kernel);
}

Cubin compile(const Kernel& kernel, const Target& target) {
  const Api& nvrtc = api();
  std::vector<const char*> names, texts, options;
  for (const auto [name, text] : kSources) names.push_back(name), texts.push_back(text);
  const std::vector<std::string> option_strings = options_for(target);
  for (const std::string& option : option_strings) options.push_back(option.c_str());

  Api::Program program;
  check(nvrtc.CreateProgram(&program, source_of(kernel).c_str(), "kernel.cu", names.size(),
                            texts.data(), names.data()));
  const std::unique_ptr<Api::Program, decltype(nvrtc.DestroyProgram)> owner(&program,
                                                                            nvrtc.DestroyProgram);
  const auto read = [&](auto get_size, auto get) {
    size_t size;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  };
  check(nvrtc.AddNameExpression(program, kernel.name.c_str()));
  const bool failed = nvrtc.CompileProgram(program, options.size(), options.data());
  const std::string log = read(nvrtc.GetProgramLogSize, nvrtc.GetProgramLog).c_str();
  if (failed) throw std::runtime_error("could not compile " + key_of(kernel, target) + "\n" + log);
  const char* symbol;
  check(nvrtc.GetLoweredName(program, kernel.name.c_str(), &symbol));
  return {symbol, log, read(nvrtc.GetCUBINSize, nvrtc.GetCUBIN)};
}

}  // namespace seqops::nvrtc

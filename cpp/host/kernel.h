// How a launcher names a kernel, and what a kernel is compiled for.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "device/common.h"

namespace seqops {

// One instantiation. Its text is made only of our own names and of numbers.
struct Kernel {
  std::string header;       // the file that defines the template, from cpp/ on
  std::string name;         // with the template's arguments, as seen from namespace seqops
  std::string definitions;  // of types that the name uses
  auto operator<=>(const Kernel&) const = default;
};

struct Target {
  int code_of;                      // the Architecture whose features the kernel uses
  int runs_on;                      // the one that the cubin is for, which differs only in tests
  bool with_delays, for_racecheck;  // see docs/testing.md
  auto operator<=>(const Target&) const = default;
};

// `name<arguments...>`, for arguments that are numbers, booleans or C++ text.
template <class... Arguments>
std::string instantiation(std::string name, const Arguments&... arguments) {
  const auto text = []<class T>(const T& argument) -> std::string {
    if constexpr (std::is_same_v<T, bool>) {
      return argument ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
      return std::to_string(argument);
    } else {
      return std::string(argument);
    }
  };
  const char* separator = "<";
  (((name += separator) += text(arguments), separator = ", "), ...);
  return name += ">";
}

// Lines for a struct of constants, from each one's type and name, and its value.
using Constants = std::initializer_list<std::pair<const char*, int>>;
inline std::string constants(Constants all) {
  std::string text;
  for (const auto& [name, value] : all)
    text.append("  static constexpr ").append(name).append(" = ").append(std::to_string(value)) +=
        ";\n";
  return text;
}

// The members of a struct of ints from `first` on, with commas between them.
template <class Ints>
std::string members(const Ints& ints, int first = 0) {
  const auto all = std::bit_cast<std::array<int, sizeof ints / sizeof(int)>>(ints);
  std::string text;
  for (const int member : std::span(all).subspan(first))
    text.append(text.empty() ? "" : ", ").append(std::to_string(member));
  return text;
}

template <class Enum>
std::string enumerator(std::string type, Enum value) {
  return type + "(" + std::to_string(int(value)) + ")";
}

// The names in device/pack.cuh and device/math.cuh.
inline const char* element_name(Format format) {
  constexpr const char* kNames[] = {"Bfloat16", "Float16", "float", "float"};
  return kNames[int(format)];
}

inline const char* math_name(Format format, bool keeps_infinity = true) {
  constexpr const char* kNames[] = {"Bfloat16Math", "Float16Math", "TensorFloat32Math"};
  if (format != Format::kFloat32) return kNames[int(format)];
  return keeps_infinity ? "ThreePassMath<true>" : "ThreePassMath<false>";
}

}  // namespace seqops

cmake_minimum_required(VERSION 3.26)
project(jax_seqops LANGUAGES CXX)

set(JAX_SEQOPS_CUDA AUTO CACHE STRING "Build the CUDA extension: ON, OFF, or AUTO (on Linux only)")

if(NOT JAX_SEQOPS_CUDA OR (JAX_SEQOPS_CUDA STREQUAL AUTO AND NOT LINUX))
  message(STATUS "Building without CUDA kernels: every op will run as plain JAX")
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Sets `out` to the first `relative` that exists under an entry of Python's path.
function(find_on_python_path out relative)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import os, sys; print(next(filter(os.path.exists, (f'{p}/${relative}' for p in sys.path)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT found)
    message(FATAL_ERROR "${relative} is not installed: see build-system.requires in pyproject.toml")
  endif()
  set(${out} "${found}" PARENT_SCOPE)
endfunction()

find_on_python_path(XLA_INCLUDE jaxlib/include)
find_on_python_path(CUDA_INCLUDE nvidia/cu13/include)  # for cuda.h alone

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Device code is not compiled here. It goes into the extension as text, for NVRTC.
set(ROOT "${CMAKE_CURRENT_SOURCE_DIR}/cpp")
file(GLOB DEVICE_FILES CONFIGURE_DEPENDS RELATIVE "${ROOT}"
  cpp/device/*.h cpp/device/*.cuh cpp/*/kernels/*.h cpp/*/kernels/*.cuh)
list(TRANSFORM DEVICE_FILES PREPEND "${ROOT}/" OUTPUT_VARIABLE DEVICE_PATHS)
set(EMBEDDED "${CMAKE_CURRENT_BINARY_DIR}/sources.cc")
add_custom_command(OUTPUT "${EMBEDDED}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${ROOT}" "-DFILES=${DEVICE_FILES}" "-DOUTPUT=${EMBEDDED}"
          -P "${ROOT}/host/embed_sources.cmake"
  DEPENDS ${DEVICE_PATHS} cpp/host/embed_sources.cmake VERBATIM)

# The launchers know nothing of XLA or Python.
file(GLOB BINDINGS CONFIGURE_DEPENDS cpp/module.cc cpp/*/handler*.cc cpp/*/bindings.cc)
file(GLOB_RECURSE LAUNCHERS CONFIGURE_DEPENDS cpp/*.cc)
list(REMOVE_ITEM LAUNCHERS ${BINDINGS})
add_library(launchers STATIC ${LAUNCHERS} "${EMBEDDED}")
target_include_directories(launchers PUBLIC cpp)
target_include_directories(launchers SYSTEM PUBLIC "${CUDA_INCLUDE}")
target_compile_options(launchers PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(launchers PUBLIC ${CMAKE_DL_LIBS} Threads::Threads)

nanobind_add_module(_kernels STABLE_ABI ${BINDINGS})
target_include_directories(_kernels SYSTEM PRIVATE "${XLA_INCLUDE}")
target_link_libraries(_kernels PRIVATE launchers)
install(TARGETS _kernels LIBRARY DESTINATION jax_seqops)

foreach(folder tests/sanitize benchmarks/planner)
  cmake_path(GET folder FILENAME program)
  file(GLOB own_sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${program} EXCLUDE_FROM_ALL ${own_sources})
  target_link_libraries(${program} PRIVATE launchers)
endforeach()

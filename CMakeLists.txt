cmake_minimum_required(VERSION 3.26)
project(jax_seqops LANGUAGES CXX)

set(JAX_SEQOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (on Linux only)")
option(JAX_SEQOPS_FOR_RACECHECK "Order shared memory only in ways that racecheck follows")

if(NOT JAX_SEQOPS_CUDA OR (JAX_SEQOPS_CUDA STREQUAL AUTO AND NOT LINUX))
  message(STATUS "Building without CUDA kernels: every op will run as plain JAX")
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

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
if(NOT CMAKE_CUDA_COMPILER)
  find_on_python_path(CMAKE_CUDA_COMPILER nvidia/cu13/bin/nvcc)
endif()
# The wheel keeps its libraries in lib/, where nvcc does not look.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH CUDA_BIN)
string(APPEND CMAKE_CUDA_FLAGS " -L${CUDA_BIN}/../lib")
if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
else()
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real)  # PTX is added below
endif()
# Two slow builds for tests. Neither is cached, so the next build is an ordinary one again.
if("$ENV{JAX_SEQOPS_UNOPTIMISED}")  # only shows that the kernels compile
  string(APPEND CMAKE_CUDA_FLAGS " --Ofast-compile=max")
endif()
if("$ENV{JAX_SEQOPS_DELAYS}")  # brings out races
  string(APPEND CMAKE_CUDA_FLAGS " -DSEQOPS_WITH_DELAYS")
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

file(GLOB SOURCES CONFIGURE_DEPENDS cpp/*.cc cpp/*/*.cc cpp/*/*.cu cpp/*/*/*.cc cpp/*/*/*.cu)
# The recurrent kernels take longest. Started first, they leave the short files to fill idle cores.
file(GLOB LONGEST cpp/rnn/*.cu)
list(PREPEND SOURCES ${LONGEST})
list(REMOVE_DUPLICATES SOURCES)
nanobind_add_module(_kernels STABLE_ABI NOMINSIZE ${SOURCES})
target_include_directories(_kernels PRIVATE cpp)
target_include_directories(_kernels SYSTEM PRIVATE
  "${XLA_INCLUDE}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
if(NOT DEFINED ENV{CUDAARCHS})
  # Later cards get the PTX that is made for Ampere anyway. Only the kernels that have a use for
  # clusters or for sleeping at a barrier are compiled a third time.
  foreach(source ${SOURCES})
    if(source MATCHES "/(persistent_clusters|streamed)[.]cu$")
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90,code=compute_90)
    elseif(source MATCHES "[.]cu$")
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_80,code=compute_80)
    endif()
  endforeach()
endif()
if(JAX_SEQOPS_FOR_RACECHECK)
  add_compile_definitions(SEQOPS_FOR_RACECHECK)
endif()
install(TARGETS _kernels LIBRARY DESTINATION jax_seqops)

# Programs that call the launchers without XLA.
foreach(folder tests/sanitize benchmarks/planner)
  cmake_path(GET folder FILENAME program)
  file(GLOB own_sources ${folder}/*.cc ${folder}/*.cu)
  add_executable(${program} EXCLUDE_FROM_ALL ${own_sources}
    "$<FILTER:$<TARGET_OBJECTS:_kernels>,EXCLUDE,(handlers|module|bindings)[.]cc>")
  target_include_directories(${program} PRIVATE cpp ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${program} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  set_target_properties(${program} PROPERTIES LINKER_LANGUAGE CUDA)
endforeach()

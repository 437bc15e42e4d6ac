cmake_minimum_required(VERSION 3.20...4.0)
project(gradpool LANGUAGES CXX)

option(GRADPOOL_WERROR "Treat compiler warnings as errors" OFF)
option(GRADPOOL_TESTS "Build the core's tests, which need GoogleTest" OFF)
option(GRADPOOL_BENCHMARKS "Build the core's microbenchmarks, which need Google Benchmark" OFF)
set(GRADPOOL_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# No contraction into fused multiply-adds, so that every instruction set gives the same bits.
add_library(gradpool_options INTERFACE)
target_include_directories(gradpool_options INTERFACE cpp)
target_compile_options(gradpool_options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
                                                  $<$<BOOL:${GRADPOOL_WERROR}>:-Werror>)
if(GRADPOOL_SANITIZE)
  # The vptr check needs a free descriptor, and one test leaves none. The core has nothing virtual.
  target_compile_options(gradpool_options INTERFACE -O1 -g1 -fsanitize=${GRADPOOL_SANITIZE}
                                                    -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_definitions(gradpool_options INTERFACE _GLIBCXX_ASSERTIONS)
  target_link_options(gradpool_options INTERFACE -fsanitize=${GRADPOOL_SANITIZE})
endif()

add_library(
  gradpool_core STATIC
  cpp/collective/all_to_all.cpp
  cpp/collective/collectives.cpp
  cpp/collective/exchange.cpp
  cpp/collective/reduction.cpp
  cpp/compression/codec.cpp
  cpp/compression/lossless_model.cpp
  cpp/compression/rounded_model.cpp
  cpp/compression/sparse_loco.cpp
  cpp/kernels/dispatch.cpp
  cpp/kernels/pool.cpp
  cpp/kernels/scratch.cpp
  cpp/step/combination.cpp
  cpp/step/drift.cpp
  cpp/step/optimizer.cpp
  cpp/step/passes.cpp
  cpp/step/rows.cpp
  cpp/step/step.cpp
  cpp/store/layout.cpp
  cpp/store/patch_log.cpp
  cpp/store/region.cpp
  cpp/store/store.cpp
  cpp/store/views.cpp)
target_link_libraries(gradpool_core PUBLIC gradpool_options Threads::Threads)

# Compiles the kernels' sources for an instruction set, into a namespace of that name.
function(gradpool_add_kernels isa)
  add_library(gradpool_kernels_${isa} OBJECT cpp/kernels/kernels.cpp cpp/kernels/sparse.cpp)
  target_link_libraries(gradpool_kernels_${isa} PRIVATE gradpool_options)
  target_compile_definitions(gradpool_kernels_${isa} PRIVATE GRADPOOL_ISA=${isa})
  target_compile_options(gradpool_kernels_${isa} PRIVATE ${ARGN})
  target_sources(gradpool_core PRIVATE $<TARGET_OBJECTS:gradpool_kernels_${isa}>)
endfunction()

gradpool_add_kernels(baseline -DGRADPOOL_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  gradpool_add_kernels(avx2 -mavx2 -mfma -mf16c)
  gradpool_add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  gradpool_add_kernels(neon)
endif()

if(GRADPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(GRADPOOL_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()

if(SKBUILD)
  enable_language(C)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  find_package(Cython MODULE REQUIRED)
  include(UseCython)

  pybind11_add_module(
    _native
    NO_EXTRAS
    cpp/bindings/collective.cpp
    cpp/bindings/module.cpp
    cpp/bindings/compression.cpp
    cpp/bindings/dlpack.cpp
    cpp/bindings/rows.cpp
    cpp/bindings/sockets.cpp
    cpp/bindings/step.cpp
    cpp/bindings/store.cpp
    cpp/bindings/tensors.cpp)
  target_link_libraries(_native PRIVATE gradpool_core)
  install(TARGETS _native DESTINATION gradpool)

  cython_transpile(python/gradpool/_transport/frames.pyx LANGUAGE C OUTPUT_VARIABLE frames_c)
  python_add_library(frames MODULE "${frames_c}" WITH_SOABI)
  if(GRADPOOL_SANITIZE)
    target_link_libraries(frames PRIVATE gradpool_options)
  endif()
  install(TARGETS frames DESTINATION gradpool/_transport)
endif()

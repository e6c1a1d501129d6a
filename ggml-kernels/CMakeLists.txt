# The kernels need only libc and OpenMP, and build alone with `cmake -S ggml-kernels`.
cmake_minimum_required(VERSION 3.21)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(infer-kernels LANGUAGES C)
  include(toolchain.cmake)
endif()

find_package(OpenMP REQUIRED COMPONENTS C)

add_library(infer_kernels OBJECT cache_rows.c cost.c routing.c self_check.c)
target_include_directories(infer_kernels PUBLIC .)
target_link_libraries(infer_kernels PUBLIC OpenMP::OpenMP_C m)

add_subdirectory(formats)
add_subdirectory(cpu)
add_subdirectory(cuda)
if(INFER_BUILD_TESTS AND INFER_TEST_CUDA_EMULATION AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(tests/emulation/cuda)
endif()
if(INFER_BUILD_TESTS)
  add_subdirectory(tests)
  add_subdirectory(benchmark)
endif()

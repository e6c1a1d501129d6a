# The plug-in, libinfer-cuda.so. It needs neither the driver nor cuBLAS until it runs.
set(INFER_CUDA_ARCHITECTURES 80 89 90a CACHE STRING "The GPUs to compile for, such as 80;89;90a")
option(INFER_CUDA_FORBID_SPILLS "Fail if a CUDA kernel spills registers" OFF)

set(sources
    backend.cu batch.cu launch.cu limits.cu run.cu self_check.cu weights.cu
    attention/attention.cu attention/decode.cu attention/packs.cu attention/pages.cu
    attention/plain.cu attention/prefill.cu attention/sparse.cu attention/store.cu attention/tally.cu
    attention/wide.cu
    ops/adapters.cu ops/embed.cu ops/experts.cu ops/linear.cu ops/recurrent.cu ops/rows.cu ops/top.cu
    products/arranging.cu products/blas.cu products/choose.cu products/compact.cu products/fragments.cu
    products/gemv.cu products/int8.cu products/mma.cu products/neurons.cu products/patches.cu
    products/plain.cu products/rounding.cu products/sparse.cu products/stored.cu products/tiles.cu
    products/transposed.cu products/wgmma.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY INFER_CUDA_SOURCES ${sources})

# From an archive, the linker takes only what the plug-in calls.
add_library(infer_kernels_archive STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:infer_kernels>)
target_include_directories(infer_kernels_archive INTERFACE ..)
target_link_libraries(infer_kernels_archive INTERFACE OpenMP::OpenMP_C m)

if(NOT INFER_CUDA OR (CMAKE_CROSSCOMPILING AND NOT CMAKE_CUDA_COMPILER))
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # older releases of CMake do not know 90a
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL NVIDIA OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  message(WARNING "The CUDA plug-in is left out, since it needs nvcc 12.0 or later")
  return()
endif()

set(options --expt-relaxed-constexpr -Xfatbin=-compress-all
            -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-ffp-contract=off,-fopenmp)
if(INFER_WERROR)
  list(APPEND options -Werror=all-warnings -Xcompiler=-Werror)
endif()
if(INFER_CUDA_FORBID_SPILLS)
  list(APPEND options -Xptxas=-warn-spills,-Werror)
endif()

# All but 90a come from one PTX, which is kept for the driver to compile for later GPUs.
set(portable ${INFER_CUDA_ARCHITECTURES})
list(REMOVE_ITEM portable 90a)
list(TRANSFORM portable PREPEND sm_)
if(portable)
  list(APPEND portable compute_80)
  list(JOIN portable , codes)
  list(APPEND options "-gencode=arch=compute_80,code=[${codes}]")
endif()
if(90a IN_LIST INFER_CUDA_ARCHITECTURES)
  list(APPEND options -gencode=arch=compute_90a,code=sm_90a)
endif()

add_library(infer-cuda MODULE ${sources})
set_target_properties(infer-cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                            CUDA_RUNTIME_LIBRARY Static)
target_compile_options(infer-cuda PRIVATE ${options})
target_link_libraries(infer-cuda PRIVATE infer_kernels_archive)
target_link_options(infer-cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:--gc-sections,--as-needed,--no-undefined)

# cuBLAS is looked for beside the toolkit's runtime too.
find_library(INFER_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
if(INFER_CUDART)
  file(REAL_PATH ${INFER_CUDART} cudart)
  cmake_path(GET cudart PARENT_PATH toolkit_libraries)
  target_link_options(infer-cuda PRIVATE LINKER:--enable-new-dtags,-rpath,${toolkit_libraries})
endif()

# The plug-in, libinfer-cuda.so.
set(INFER_CUDA_ARCHITECTURES 80 89 90a CACHE STRING "The GPUs to compile for, such as 80;89;90a")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
set_property(GLOBAL PROPERTY INFER_CUDA_SOURCES ${sources})

include(CheckLanguage)
check_language(CUDA)
if(NOT INFER_CUDA OR NOT CMAKE_CUDA_COMPILER)
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # older releases of CMake do not know 90a
enable_language(CUDA)

add_library(infer-cuda MODULE ${sources})
set_target_properties(infer-cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(infer-cuda PRIVATE infer_kernels)
set(options --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-fopenmp)
foreach(architecture ${INFER_CUDA_ARCHITECTURES})
  list(APPEND options -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
target_compile_options(infer-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")

# libinfer-cuda-emulated.so: the plug-in's own sources, compiled for the host over a model of the GPU.
# See docs/testing.md.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  return()
endif()
set(CMAKE_CXX_FLAGS_RELEASE "") # the targets choose
set(CMAKE_CXX_FLAGS_DEBUG "")
enable_language(CXX)
include(CheckLinkerFlag)
set(script LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/shared.ld)
check_linker_flag(CXX ${script} INFER_LINKER_INSERTS_SECTIONS)
if(NOT INFER_LINKER_INSERTS_SECTIONS)
  message(WARNING "The CUDA emulation is left out, since it needs GNU ld or lld")
  return()
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_compile_options(-g1 -fno-strict-aliasing -fno-exceptions -fno-rtti -ftls-model=initial-exec)
if(INFER_SANITIZE) # these would more than double the time to compile
  add_compile_options(-fno-sanitize=null,pointer-overflow,object-size -fno-sanitize-address-use-after-scope)
endif()
if(INFER_HOST_HAS_AVX2)
  add_compile_options(-mavx2 -mfma -mf16c)
endif()

add_library(infer_emulated_gpu OBJECT blas.cpp block.cpp device.cpp fiber.cpp hopper.cpp instructions.cpp
            memory.cpp shared.cpp streams.cpp)
target_include_directories(infer_emulated_gpu PUBLIC include ../../..)
target_compile_options(infer_emulated_gpu PRIVATE -O2 -ftree-vectorize -fopenmp-simd -ffp-contract=fast
                       -fcf-protection=none -Wno-psabi)
if(INFER_SANITIZE MATCHES undefined)
  target_compile_definitions(infer_emulated_gpu PRIVATE EMULATION_HAS_UBSAN)
endif()

# For the sources of kernels.
target_compile_options(infer_emulated_gpu INTERFACE -O1 -fdata-sections -Wno-unknown-pragmas
                       -fsanitize=alignment -fno-sanitize-recover=alignment)
target_link_options(infer_emulated_gpu INTERFACE ${script} LINKER:--wrap=dlopen,--wrap=dlsym,--wrap=dlclose)

get_property(sources GLOBAL PROPERTY INFER_CUDA_SOURCES)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_library(infer-cuda-emulated MODULE ${sources})
target_link_libraries(infer-cuda-emulated PRIVATE infer_emulated_gpu infer_kernels_archive)
target_compile_options(infer-cuda-emulated PRIVATE ${OpenMP_C_FLAGS})
target_link_options(infer-cuda-emulated PRIVATE LINKER:-z,nodelete)

infer_add_test(kernels_gpu_model test_model.cpp LIBRARIES infer_emulated_gpu)

# gcc 12 crashes as it vectorizes the references' loops of fmax and fmin.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  add_compile_options(-fno-tree-vectorize)
endif()

add_library(infer_kernel_rig STATIC gpu.c mirror.c reference.c rig.c sequences.c weights.c)
target_link_libraries(infer_kernel_rig PUBLIC infer_kernels PkgConfig::CMOCKA ${CMAKE_DL_LIBS})

# Each of these suites is one test per layer, so that a layer that cannot run here shows as skipped.
set(suites adapters attention caches chains experts linear matmul placement recurrent rows sparse_weights sparse_mlp
           threads)
get_target_property(layers infer_kernels LAYERS)
foreach(suite ${suites})
  add_executable(test_kernels_${suite} test_${suite}.c)
  set_target_properties(test_kernels_${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(test_kernels_${suite} PRIVATE infer_kernel_rig infer_kernels)
  foreach(layer ${layers})
    add_test(NAME kernels_${suite}_${layer} COMMAND test_kernels_${suite})
    set_tests_properties(kernels_${suite}_${layer} PROPERTIES ENVIRONMENT INFER_TEST_LAYER=${layer}
                         SKIP_RETURN_CODE 77 TIMEOUT 300) # a broken barrier hangs
  endforeach()
endforeach()

# add_gpu_test(NAME PLUGIN SUITE VARIANT [ENVIRONMENT...]), if that plug-in is built.
function(add_gpu_test name plugin suite variant)
  if(TARGET ${plugin})
    add_test(NAME ${name} COMMAND test_kernels_${suite})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
    set_property(TEST ${name} PROPERTY ENVIRONMENT INFER_CUDA_PLUGIN=$<TARGET_FILE:${plugin}>
                 INFER_TEST_LAYER=${variant} ${ARGN})
  endif()
endfunction()

# The emulated GPUs differ, so that work is split in several ways. An sm_89 has the least shared memory.
set(cuda_sm80_emulation INFER_EMULATED_ARCHITECTURE=89 INFER_EMULATED_MULTIPROCESSORS=14)
if(INFER_SANITIZE) # which slows the emulation several times
  set(cuda_all_emulation INFER_TEST_EXACT=1 INFER_TEST_TYPE=Q4_0,Q6_K,HIGGS3,W4A4,Q2_K,BF16)
endif()
foreach(suite adapters attention caches chains experts linear matmul recurrent rows sparse_mlp sparse_weights)
  foreach(variant cuda_plain cuda_blas cuda_sm80 cuda_all)
    if(variant STREQUAL cuda_blas AND NOT suite MATCHES "adapters|chains|experts|linear|matmul|sparse")
      continue()
    endif()
    set(name kernels_${suite}_${variant})
    add_gpu_test(${name} infer-cuda ${suite} ${variant})
    if(variant STREQUAL cuda_all OR NOT INFER_SANITIZE)
      add_gpu_test(${name}_emulated infer-cuda-emulated ${suite} ${variant} ${${variant}_emulation})
    endif()
  endforeach()
endforeach()

infer_add_test(kernels_machine test_machine.c LIBRARIES infer_kernels)
infer_add_test(kernels_layers test_layers.c LIBRARIES infer_kernel_rig infer_kernels)

infer_add_test(cuda_runtime test_cuda_runtime.c averager.c LIBRARIES infer_kernel_rig infer_kernels)
if(TARGET infer-cuda-emulated)
  set_property(TEST cuda_runtime PROPERTY ENVIRONMENT INFER_TEST_LAYER=cuda_all
               INFER_CUDA_PLUGIN=$<TARGET_FILE:infer-cuda-emulated>)
endif()
if(TARGET infer-cuda)
  add_test(NAME cuda_runtime_on_gpu COMMAND test_cuda_runtime)
  set_tests_properties(cuda_runtime_on_gpu PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "INFER_TEST_LAYER=cuda_all;INFER_CUDA_PLUGIN=$<TARGET_FILE:infer-cuda>")
endif()

add_executable(print_layer print_layer.c)
set_target_properties(print_layer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(print_layer PRIVATE infer_kernel_rig infer_kernels)

if(INFER_TEST_EMULATION)
  add_subdirectory(emulation)
endif()

# The layers that this machine lacks, and the choice of a layer on other processors. See docs/testing.md.

# add_test_if(CONDITION NAME COMMAND...): skipped where a tool is missing.
function(add_test_if condition name)
  if(${condition})
    add_test(NAME ${name} COMMAND ${ARGN})
  else()
    add_test(NAME ${name} COMMAND sh -c "exit 77")
  endif()
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

function(expect_layer condition processor layer)
  add_test_if(${condition} kernels_choice_on_${processor} ${ARGN})
  set_tests_properties(kernels_choice_on_${processor} PROPERTIES PASS_REGULAR_EXPRESSION "^${layer}\n$")
endfunction()

# ---- x86: the sources of the wide layers over SIMDe, which the rig falls back to ----

if("avx2" IN_LIST layers)
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h)
  if(SIMDE_INCLUDE_DIR)
    add_library(infer_emulated_layers STATIC amx.c layers.c)
    set_property(SOURCE amx.c PROPERTY COMPILE_OPTIONS -mavx2 -mfma -fopenmp-simd -fno-trapping-math -O3)
    foreach(layer avxvnni avx512bw avx512vnni avx512 amx)
      set(source ${CMAKE_CURRENT_SOURCE_DIR}/../../cpu/layers/${layer}.c)
      target_sources(infer_emulated_layers PRIVATE ${source})
      target_compile_definitions(infer_emulated_layers PRIVATE infer_cpu_layer_${layer}=emulated_layer_${layer})
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -include ${CMAKE_CURRENT_SOURCE_DIR}/x86.h
                   -include ${CMAKE_CURRENT_SOURCE_DIR}/amx_intrinsics.h
                   -mavx2 -mfma -mf16c -Wno-psabi -O1 -DINFER_KEEP_LOOPS)
    endforeach()
    target_include_directories(infer_emulated_layers SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
    target_include_directories(infer_emulated_layers PRIVATE ../..)
    target_link_libraries(infer_kernel_rig PRIVATE infer_emulated_layers)
    set_property(SOURCE ../rig.c TARGET_DIRECTORY infer_kernel_rig PROPERTY COMPILE_DEFINITIONS INFER_EMULATES_X86)
    infer_add_test(kernels_amx_model test_amx.c LIBRARIES infer_kernel_rig infer_emulated_layers infer_kernels)
  endif()

  find_program(QEMU_X86 qemu-x86_64)
  set(print_layer $<TARGET_FILE:print_layer>)
  expect_layer(QEMU_X86 nehalem generic ${QEMU_X86} -cpu Nehalem ${print_layer})
  expect_layer(QEMU_X86 avx2_without_xsave generic ${QEMU_X86} -cpu max,-xsave ${print_layer})
  expect_layer(QEMU_X86 avx2_without_fma generic ${QEMU_X86} -cpu max,-fma ${print_layer})
  expect_layer(QEMU_X86 avx2 avx2 ${QEMU_X86} -cpu Nehalem,+xsave,+avx,+avx2,+fma,+f16c ${print_layer})
endif()

# ---- AArch64: each layer under qemu, on the plainest processor that has it ----

find_program(QEMU_AARCH64 qemu-aarch64)
find_program(AARCH64_COMPILER aarch64-linux-gnu-gcc)
if(QEMU_AARCH64 AND AARCH64_COMPILER)
  set(runs_aarch64 ON)
endif()

if("neon" IN_LIST layers)
  set(aarch64_build ${CMAKE_CURRENT_BINARY_DIR}/../..)
  set(runs_aarch64 ${QEMU_AARCH64})
elseif(runs_aarch64)
  set(aarch64_build ${CMAKE_CURRENT_BINARY_DIR}/aarch64)
  include(ExternalProject)
  ExternalProject_Add(
    kernels_aarch64
    SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../..
    BINARY_DIR ${aarch64_build}
    CMAKE_ARGS --toolchain ${CMAKE_CURRENT_SOURCE_DIR}/aarch64.cmake --log-level=WARNING
               -DINFER_BUILD_TESTS=ON -DINFER_WERROR=${INFER_WERROR}
    BUILD_ALWAYS ON
    INSTALL_COMMAND "")
  execute_process(COMMAND ${AARCH64_COMPILER} -print-file-name=ld-linux-aarch64.so.1 OUTPUT_VARIABLE loader
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET loader PARENT_PATH libraries)
  set(library_option -L ${libraries}/..)
endif()

# qemu is some 25 times slower, so a part of this is left to the slow suites: the cases with large matrices, and
# the float kernels of the later layers, which are the same source as neon's.
set(large_cases rows_around_panels_and_tiles enough_rows_for_the_largest_tiles tokens_around_tiles
                many_tokens_across_panels_and_chunks)
list(JOIN large_cases , large_cases)

set(arm_layers neon dotprod i8mm)
set(processors cortex-a53 neoverse-n1 max)
foreach(layer processor IN ZIP_LISTS arm_layers processors)
  set(qemu ${QEMU_AARCH64} ${library_option} -cpu ${processor})
  expect_layer(runs_aarch64 ${processor} ${layer} ${qemu} ${aarch64_build}/tests/print_layer)
  string(TOUPPER ${layer} id)
  if(INFER_HOST_HAS_${id})
    continue()
  endif()
  add_test_if(runs_aarch64 kernels_edges_${layer}_qemu ${qemu} ${aarch64_build}/tests/test_kernels_matmul)
  set_tests_properties(kernels_edges_${layer}_qemu PROPERTIES ENVIRONMENT
                       "INFER_TEST_LAYER=${layer};INFER_TEST_OMIT=${large_cases}")
  foreach(suite ${suites})
    add_test_if(runs_aarch64 kernels_${suite}_${layer}_qemu ${qemu} ${aarch64_build}/tests/test_kernels_${suite})
    set_tests_properties(kernels_${suite}_${layer}_qemu PROPERTIES ENVIRONMENT INFER_TEST_LAYER=${layer})
    if(suite STREQUAL "matmul" OR NOT layer STREQUAL "neon")
      set_tests_properties(kernels_${suite}_${layer}_qemu PROPERTIES LABELS slow)
    endif()
  endforeach()
endforeach()
add_test_if(runs_aarch64 kernels_layers_qemu ${qemu} ${aarch64_build}/tests/test_kernels_layers)
add_test_if(runs_aarch64 formats_qemu ${qemu} ${aarch64_build}/formats/tests/test_formats)

# Compiler settings and test helpers, shared by the whole project and by the kernels when built alone.
option(INFER_BUILD_TESTS "Build the test suites (needs cmocka)" OFF)
option(INFER_TEST_EMULATION "Also test the kernel layers that this machine lacks (needs SIMDe, qemu, a cross compiler)" OFF)
option(INFER_TEST_CUDA_EMULATION "Also test the CUDA kernels on a model of the GPU (needs a C++ compiler)" ON)
option(INFER_CUDA "Build the CUDA plug-in if nvcc is found" ${PROJECT_IS_TOP_LEVEL})
option(INFER_WERROR "Treat warnings as errors" OFF)
option(INFER_HOST_LAYERS_ONLY "Save build time: leave out the kernel layers that this machine cannot run" OFF)
option(INFER_GENERIC_LAYER_ONLY "Save more, for tests: leave out every kernel layer but the generic one" OFF)
set(INFER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

add_compile_definitions(_GNU_SOURCE)
# Results are reproducible only if the compiler fuses no multiply-add that the source does not spell.
set(host_options -ffp-contract=off -fno-math-errno -Wall -Wextra -Wvla -Wno-missing-field-initializers
                 $<$<BOOL:${INFER_WERROR}>:-Werror>)
if(CMAKE_C_COMPILER_ID MATCHES Clang) # our pragmas to unroll are hints, and it warns of each that it does not take
    add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wno-pass-failed>)
endif()
if(NOT PROJECT_IS_TOP_LEVEL) # a host's -ffast-math would reorder sums, and drop the checks for NaN
    list(PREPEND host_options -fno-fast-math)
endif()
if(INFER_SANITIZE)
    list(APPEND host_options -fsanitize=${INFER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${INFER_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_options}>"
                    "$<$<COMPILE_LANGUAGE:C>:-Wpedantic;-Wstrict-prototypes;-Wmissing-prototypes>")

if(INFER_BUILD_TESTS)
  enable_testing()
  if(INFER_SMALL_CMOCKA)
    add_subdirectory(${CMAKE_CURRENT_LIST_DIR}/tests/emulation/cmocka small-cmocka)
  else()
    find_package(PkgConfig REQUIRED)
    pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  endif()
endif()

# infer_add_test(NAME SOURCES... [LIBRARIES ...] [SLOW]): one cmocka program. SLOW ones carry the label "slow".
function(infer_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 TEST SLOW "" LIBRARIES)
  add_executable(test_${name} ${TEST_UNPARSED_ARGUMENTS})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(test_${name} PRIVATE PkgConfig::CMOCKA ${TEST_LIBRARIES})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  if(TEST_SLOW)
    set_tests_properties(${name} PROPERTIES LABELS slow)
  endif()
endfunction()

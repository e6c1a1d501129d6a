find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)

add_library(test_support STATIC support/support.c)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PRIVATE TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC infer_internal PkgConfig::CMOCKA)

# infer_add_script_test(NAME SCRIPT [SLOW] [PYTHON PATH] [SANITIZED CASE...]): a Python unittest file that drives
# the built programs. Under sanitizers, only the cases whose names contain one of SANITIZED run, if any are given.
function(infer_add_script_test name script)
  cmake_parse_arguments(PARSE_ARGV 2 TEST SLOW PYTHON SANITIZED)
  if(NOT TEST_PYTHON)
    set(TEST_PYTHON Python3::Interpreter)
  endif()
  if(INFER_SANITIZE)
    list(TRANSFORM TEST_SANITIZED PREPEND -k OUTPUT_VARIABLE choice)
  endif()
  add_test(NAME ${name} COMMAND ${TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} -v ${choice})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                       "INFER_BUILD_DIR=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests")
  if(TEST_SLOW)
    set_tests_properties(${name} PROPERTIES LABELS slow)
  endif()
endfunction()

foreach(area base gguf tokenizer chat sample models engine adapters calls quantize hub cli serve limits cluster gpu compatibility install fuzz)
  add_subdirectory(${area})
endforeach()

foreach(suite refusals replies soak)
  infer_add_script_test(serve_${suite} test_${suite}.py)
  set_tests_properties(serve_${suite} PROPERTIES FIXTURES_REQUIRED tiny_models)
endforeach()

if(INFER_SANITIZE STREQUAL thread) # under which the floods take minutes, and an idle server has a thread that wakes
  set(load_cases SANITIZED Signals leaves can_wait comments listening one_choice)
endif()
infer_add_script_test(serve_load test_load.py ${load_cases})
set_tests_properties(serve_load PROPERTIES FIXTURES_REQUIRED tiny_models)

add_library(failing_gpu MODULE failing_gpu.c ../engine/fake_gpus.c)
set_target_properties(failing_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(failing_gpu PRIVATE test_support)
infer_add_script_test(serve_failed_steps test_failed_steps.py)
set_property(TEST serve_failed_steps APPEND PROPERTY ENVIRONMENT INFER_TEST_PLUGIN=$<TARGET_FILE:failing_gpu>)
set_tests_properties(serve_failed_steps PROPERTIES FIXTURES_REQUIRED tiny_models)

infer_add_script_test(serve_adapters test_adapters.py)
set_tests_properties(serve_adapters PROPERTIES FIXTURES_REQUIRED tiny_adapters)

infer_add_script_test(serve_page test_page.py SANITIZED RealServer)
set_tests_properties(serve_page PROPERTIES FIXTURES_REQUIRED tiny_models)

set(INFER_OPENAI_PYTHON "" CACHE FILEPATH "A Python that has the openai package, if the usual one lacks it")
infer_add_script_test(serve_openai test_openai.py PYTHON ${INFER_OPENAI_PYTHON})

infer_add_script_test(serve_full_soak test_soak.py SLOW)
set_property(TEST serve_full_soak APPEND PROPERTY ENVIRONMENT INFER_SOAK_REQUESTS=10000)
set_tests_properties(serve_openai serve_full_soak PROPERTIES FIXTURES_REQUIRED tiny_models)

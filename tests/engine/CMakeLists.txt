# Without a model: pages, the scheduler and the graph.
add_library(test_fake_cache STATIC fake_cache.c)
target_link_libraries(test_fake_cache PUBLIC test_support)
infer_add_test(kv test_kv.c LIBRARIES test_fake_cache)
infer_add_test(scheduler test_scheduler.c LIBRARIES test_fake_cache)
infer_add_test(graph test_graph.c LIBRARIES test_support)

# Through infer.h, on the tiny models.
find_package(Threads REQUIRED)
add_library(test_host STATIC host.c)
target_compile_definitions(test_host PRIVATE TINY_MODELS_DIR="${PROJECT_BINARY_DIR}/tiny-models")
target_link_libraries(test_host PUBLIC test_support)
infer_add_test(api_arguments test_arguments.c LIBRARIES test_host)
infer_add_test(api_requests test_requests.c LIBRARIES test_host)
infer_add_test(api_memory test_memory.c LIBRARIES test_host)
infer_add_test(api_profile test_profile.c LIBRARIES test_host)
infer_add_test(api_device test_device.c LIBRARIES test_host)
target_link_options(test_api_device PRIVATE LINKER:--wrap=infer_cpu_layers)
infer_add_test(same_bits test_same_bits.c LIBRARIES test_host infer_tools Threads::Threads)
add_test(NAME same_bits_full COMMAND test_same_bits --full)
set_tests_properties(same_bits_full PROPERTIES LABELS slow)
set_tests_properties(api_arguments api_requests api_memory api_profile api_device same_bits same_bits_full
                     PROPERTIES FIXTURES_REQUIRED tiny_models)

if(INFER_TEST_EMULATION AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  infer_add_script_test(without_avx test_without_avx.py)
  set_tests_properties(without_avx PROPERTIES FIXTURES_REQUIRED tiny_models)
endif()

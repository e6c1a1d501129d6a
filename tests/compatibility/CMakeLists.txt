# What every later release must keep: the interfaces, and the files that users have stored.
infer_add_test(saved_caches test_saved_caches.c LIBRARIES test_host)
target_link_options(test_saved_caches PRIVATE LINKER:--wrap=infer_version_number,--wrap=infer_kv_fit_basis)
if(TARGET infer-cuda-emulated AND NOT INFER_SANITIZE)
  set_property(TEST saved_caches PROPERTY ENVIRONMENT "INFER_TEST_PLUGIN=$<TARGET_FILE:infer-cuda-emulated>")
endif()
infer_add_script_test(stored_files test_stored_files.py)

infer_add_script_test(interfaces test_interfaces.py SANITIZED route)
set_property(TEST interfaces APPEND PROPERTY ENVIRONMENT "CC=${CMAKE_C_COMPILER}")
set_tests_properties(interfaces PROPERTIES FIXTURES_REQUIRED tiny_models)

add_custom_target(renew_baseline DEPENDS infer quantize tiny_models VERBATIM WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests
                  COMMAND ${CMAKE_COMMAND} -E env INFER_BUILD_DIR=${PROJECT_BINARY_DIR}
                          ${Python3_EXECUTABLE} -B -m compatibility.renew_baseline)

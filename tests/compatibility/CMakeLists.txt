# What every later release must keep: the interfaces, and the files that users have stored.
infer_add_test(saved_caches test_saved_caches.c LIBRARIES test_host)
target_link_options(test_saved_caches PRIVATE LINKER:--wrap=infer_version_number,--wrap=infer_kv_fit_basis)
if(TARGET infer-cuda-emulated AND NOT INFER_SANITIZE)
  set_property(TEST saved_caches PROPERTY ENVIRONMENT "INFER_TEST_PLUGIN=$<TARGET_FILE:infer-cuda-emulated>")
endif()
infer_add_script_test(stored_files test_stored_files.py)

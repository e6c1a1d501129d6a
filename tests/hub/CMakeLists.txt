add_executable(resolve_model resolve_model.c)
set_target_properties(resolve_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(resolve_model PRIVATE infer_tools)

infer_add_script_test(hub_cache test_cache.py)
infer_add_script_test(hub_choice test_choice.py)
infer_add_script_test(hub_transfer test_transfer.py)
infer_add_script_test(install test_install.py)
infer_add_script_test(hub_interop test_interop.py SLOW)

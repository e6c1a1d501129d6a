infer_add_test(formats test_formats.c LIBRARIES infer_kernels)
target_compile_definitions(test_formats PRIVATE FIXTURES_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
infer_add_test(own_formats test_own_types.c LIBRARIES infer_kernels)
infer_add_test(every_float test_every_float.c LIBRARIES infer_kernels SLOW)

add_executable(quantize main.c)
target_link_libraries(quantize PRIVATE infer_tools)

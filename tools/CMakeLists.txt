add_subdirectory(common)
add_subdirectory(infer)
add_subdirectory(quantize)

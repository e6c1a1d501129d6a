foreach(suite reader writer)
  infer_add_test(gguf_${suite} test_${suite}.c LIBRARIES test_support)
endforeach()
infer_add_test(mapped_file test_mapped_file.c LIBRARIES test_support)

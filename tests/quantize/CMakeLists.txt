foreach(suite flags output_file safetensors)
  infer_add_test(${suite} test_${suite}.c LIBRARIES test_support infer_tools)
endforeach()
infer_add_script_test(quantize test_quantize.py)

# The tiny adapters, as a fixture for any suite: adapters/NAME/ and adapters/NAME.gguf in tiny-models.
add_test(NAME tiny_adapters WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests
         COMMAND ${Python3_EXECUTABLE} -B -m adapters.cases $<TARGET_FILE:quantize> ${PROJECT_BINARY_DIR}/tiny-models)
set_tests_properties(tiny_adapters PROPERTIES FIXTURES_SETUP tiny_adapters FIXTURES_REQUIRED tiny_models)

infer_add_test(api_adapters test_api.c ../engine/fake_gpus.c LIBRARIES test_host)
target_link_options(test_api_adapters PRIVATE LINKER:--wrap=infer_plugin_open)
infer_add_script_test(adapters_peft test_peft.py)
infer_add_script_test(adapters_llama_cpp test_llama_cpp.py SLOW)
set_tests_properties(api_adapters adapters_peft adapters_llama_cpp PROPERTIES FIXTURES_REQUIRED tiny_adapters)

foreach(plugin cuda cuda-emulated)
  if(TARGET infer-${plugin})
    string(REPLACE - _ name adapters_${plugin})
    infer_add_script_test(${name} test_gpu.py SANITIZED split)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT "INFER_TEST_PLUGIN=$<TARGET_FILE:infer-${plugin}>")
    set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED tiny_adapters)
  endif()
endforeach()

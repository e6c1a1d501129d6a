# The tiny models, as a build target and as a fixture for any suite: NAME/ and NAME.gguf in tiny-models.
set(tiny_models_dir ${PROJECT_BINARY_DIR}/tiny-models)
set(write_tiny_models ${Python3_EXECUTABLE} -B -m models.checkpoints $<TARGET_FILE:quantize> ${tiny_models_dir})
add_custom_target(tiny_models COMMAND ${write_tiny_models} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests
                  DEPENDS quantize VERBATIM)
add_test(NAME tiny_models COMMAND ${write_tiny_models} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests)
set_tests_properties(tiny_models PROPERTIES FIXTURES_SETUP tiny_models)

infer_add_test(model_files test_model_files.c LIBRARIES test_support)
target_compile_definitions(test_model_files PRIVATE TINY_MODELS_DIR="${tiny_models_dir}")
infer_add_script_test(architectures test_architectures.py)
infer_add_script_test(tensor_types test_tensor_types.py SLOW)
infer_add_script_test(llama_cpp test_llama_cpp.py SLOW)
set_tests_properties(model_files architectures tensor_types llama_cpp PROPERTIES FIXTURES_REQUIRED tiny_models)

infer_add_script_test(import test_import.py)
infer_add_script_test(packed test_packed.py)
infer_add_script_test(real_weights test_real_weights.py SLOW)

foreach(suite bad_input bench chat constraints embed encodings generate inspect library long_context profile scoring
              sparse_mlp speculation text usage)
  infer_add_script_test(cli_${suite} test_${suite}.py)
  set_tests_properties(cli_${suite} PROPERTIES FIXTURES_REQUIRED tiny_models)
endforeach()
set_property(TEST cli_library APPEND PROPERTY ENVIRONMENT "CC=${CMAKE_C_COMPILER}" "NM=${CMAKE_NM}")

# A sanitizer's runtime wants to be the first library loaded.
if(NOT INFER_SANITIZE)
  add_library(saboteur MODULE saboteur.c)
  target_compile_definitions(saboteur PRIVATE _GNU_SOURCE)
  target_link_libraries(saboteur PRIVATE ${CMAKE_DL_LIBS})
  infer_add_script_test(cli_interruptions test_interruptions.py)
  set_property(TEST cli_interruptions APPEND PROPERTY ENVIRONMENT "INFER_TEST_SABOTEUR=$<TARGET_FILE:saboteur>")
  set_tests_properties(cli_interruptions PROPERTIES FIXTURES_REQUIRED tiny_models)
endif()

infer_add_script_test(real_embeddings test_real_embeddings.py SLOW)

infer_add_script_test(cli_plugin test_plugin.py)
set_property(TEST cli_plugin APPEND PROPERTY ENVIRONMENT "CC=${CMAKE_C_COMPILER}")
set_tests_properties(cli_plugin PROPERTIES FIXTURES_REQUIRED tiny_models)

foreach(plugin cuda cuda-emulated)
  if(TARGET infer-${plugin})
    string(REPLACE - _ name cli_${plugin})
    # Each run begins with the self-check, which takes seconds when it is both emulated and sanitized.
    infer_add_script_test(${name} test_gpu.py SANITIZED two_gpus experts_on_the_cpu second_run reports)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT "INFER_TEST_PLUGIN=$<TARGET_FILE:infer-${plugin}>")
    set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED tiny_models)
  endif()
endforeach()

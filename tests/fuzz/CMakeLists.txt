# run.sh builds and runs these. In any other build they only give clang-tidy their commands.
option(INFER_FUZZ "Count coverage for libFuzzer (needs clang and INFER_SANITIZE)" OFF)

add_library(fuzz_harness OBJECT EXCLUDE_FROM_ALL harness.c mutator.c recipe.c wrappers.c)
target_link_libraries(fuzz_harness PUBLIC test_support)
set(wrapped infer_arena_alloc infer_file_map infer_file_discard infer_jinja_protect infer_grammar_spend)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(fuzz_harness INTERFACE -fsanitize=fuzzer ${wrapped})

add_custom_target(fuzzers)
add_dependencies(fuzzers tiny_models) # for the seeds
function(add_fuzz_target name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_harness ${ARGN})
  add_dependencies(fuzzers fuzz_${name})
endfunction()

add_fuzz_target(gguf infer_tools)
add_fuzz_target(safetensors infer_tools test_host)
target_link_options(fuzz_safetensors PRIVATE LINKER:--wrap=infer_hub_request)
add_fuzz_target(tokenizers infer_tools)
add_fuzz_target(jinja infer_serve infer_tools chat_test_support calls_test_support)
add_fuzz_target(grammars)
target_sources(fuzz_grammars PRIVATE ../sample/vocabulary.c)
add_fuzz_target(replies calls_test_support)
add_fuzz_target(caches test_host)
target_link_options(fuzz_caches PRIVATE LINKER:--wrap=infer_hash)
target_compile_definitions(fuzz_caches PRIVATE RECIPES_DIR="${PROJECT_BINARY_DIR}/fuzz/recipes")

# Counters in arithmetic would cost time and tell nothing, so the kernels have none.
if(INFER_FUZZ)
  set(coverage inline-8bit-counters,pc-table,trace-cmp)
  foreach(target infer_objects infer_tools infer_serve)
    target_compile_options(${target} PRIVATE -fsanitize-coverage=${coverage})
  endforeach()
  set(arithmetic kv/basis.c kv/leverage.c sample/logits.c)
  list(TRANSFORM arithmetic PREPEND ${PROJECT_SOURCE_DIR}/src/)
  set_property(SOURCE ${arithmetic} TARGET_DIRECTORY infer_objects APPEND PROPERTY COMPILE_OPTIONS
               -fno-sanitize-coverage=${coverage})
endif()

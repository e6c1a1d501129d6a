# What the programs share.
add_library(infer_tools STATIC flags.c flags_completion.c flags_manual.c json_file.c model_file.c output_file.c
                               process.c progress.c resolve.c scores.c text_file.c)
target_include_directories(infer_tools PUBLIC ..)
target_link_libraries(infer_tools PUBLIC infer_internal)

# Writing a model in other types.
target_sources(infer_tools PRIVATE convert/convert.c convert/imatrix.c convert/maps.c convert/mix.c convert/outliers.c
                                   convert/output.c convert/prune.c convert/source.c convert/tensor.c)

# Reading Hugging Face checkpoints and adapters.
target_sources(infer_tools PRIVATE import/adapter.c import/adapter_config.c import/config.c import/fp8.c import/import.c
                                   import/module_patterns.c import/packed.c import/pooling.c import/rope.c import/rows.c
                                   import/safetensors.c import/scheme.c import/tensors.c import/ternary.c import/vocab.c
                                   import/vocab_chat.c import/vocab_pipeline.c import/vocab_source.c)

# Downloads.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.66)
pkg_check_modules(NETTLE REQUIRED IMPORTED_TARGET nettle)
target_sources(infer_tools PRIVATE hub/cache.c hub/checkpoint.c hub/choice.c hub/download.c hub/http.c hub/repo.c
                                   hub/settings.c)
target_link_libraries(infer_tools PRIVATE PkgConfig::CURL PkgConfig::NETTLE)

# What the programs share.
add_library(infer_tools STATIC)
target_include_directories(infer_tools PUBLIC ..)
target_link_libraries(infer_tools PUBLIC infer_internal)

target_sources(infer_tools PRIVATE progress.c)
set_target_properties(infer_tools PROPERTIES LINKER_LANGUAGE C)
target_sources(infer_tools PRIVATE import_vocab.c import_vocab_chat.c import_vocab_pipeline.c import_vocab_source.c
                                   json_file.c)
target_sources(infer_tools PRIVATE flags.c flags_completion.c flags_manual.c)
target_sources(infer_tools PRIVATE output_file.c safetensors.c scores.c text_file.c)
target_sources(infer_tools PRIVATE outliers.c prune.c)

# Downloads.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.66)
pkg_check_modules(NETTLE REQUIRED IMPORTED_TARGET nettle)
target_sources(infer_tools PRIVATE resolve.c hub_cache.c hub_checkpoint.c hub_choice.c hub_download.c hub_http.c
                                   hub_repo.c hub_settings.c)
target_link_libraries(infer_tools PRIVATE PkgConfig::CURL PkgConfig::NETTLE)
target_sources(infer_tools PRIVATE import.c import_config.c import_fp8.c import_packed.c import_pooling.c
                                   import_rope.c import_rows.c import_scheme.c import_tensors.c import_ternary.c)
target_sources(infer_tools PRIVATE import_adapter.c import_adapter_config.c)
target_sources(infer_tools PRIVATE convert.c convert_maps.c convert_source.c convert_tensor.c imatrix.c mix.c)

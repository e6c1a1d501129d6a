# What the programs share.
add_library(infer_tools STATIC)
target_include_directories(infer_tools PUBLIC ..)
target_link_libraries(infer_tools PUBLIC infer_internal)

target_sources(infer_tools PRIVATE progress.c)
set_target_properties(infer_tools PROPERTIES LINKER_LANGUAGE C)
target_sources(infer_tools PRIVATE json_file.c)
target_sources(infer_tools PRIVATE flags.c output_file.c safetensors.c)

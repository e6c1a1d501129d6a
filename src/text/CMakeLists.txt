target_sources(infer_objects PRIVATE reply.c)
target_sources(infer_objects PRIVATE tokenizer.c)
add_subdirectory(tokenizer)

target_sources(infer_objects PRIVATE logits.c sampler.c)
add_subdirectory(grammar)

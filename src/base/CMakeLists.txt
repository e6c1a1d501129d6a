target_sources(infer_objects PRIVATE error.c memory.c plugin.c resident.c str.c utf8.c)
target_sources(infer_objects PRIVATE mapped_file.c)

target_sources(infer_objects PRIVATE error.c hash.c mapped_file.c memory.c plugin.c resident.c str.c utf8.c)

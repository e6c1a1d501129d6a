target_sources(infer_objects PRIVATE reply.c)

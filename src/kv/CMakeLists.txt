target_sources(infer_objects PRIVATE pool.c sequence.c)

target_sources(infer_objects PRIVATE build.c executor.c fuse.c graph.c select.c shard.c sparsify.c split.c)

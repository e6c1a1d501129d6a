target_sources(infer_kernels PRIVATE backend.c)

target_sources(infer_kernels PRIVATE blocks.c decode.c types.c)

target_sources(infer_kernels PRIVATE blocks.c decode.c encode.c types.c)

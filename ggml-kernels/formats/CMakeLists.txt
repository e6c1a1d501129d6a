target_sources(infer_kernels PRIVATE formats.h half.h)

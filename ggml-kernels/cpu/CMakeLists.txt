target_sources(infer_kernels PRIVATE backend.c layers.c matmul.c panel.c system.c team.c generic/layer.c
               ops/attention.c ops/experts.c ops/linear.c ops/recurrent.c ops/rows.c)

# Only a layer's own files get its flags, so one binary runs on every processor of the family.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 avx2/layer.c avx2/plain.c avx2/super.c)
  target_sources(infer_kernels PRIVATE ${avx2})
  set_source_files_properties(${avx2} TARGET_DIRECTORY infer_kernels PROPERTIES COMPILE_OPTIONS
                              "-mavx2;-mfma;-mf16c")
endif()

target_sources(infer_kernels PRIVATE backend.c generic.c layers.c matmul.c panel.c system.c team.c
               ops/attention.c ops/experts.c ops/linear.c ops/recurrent.c ops/rows.c)

# Only a layer's own file gets its flags, so one binary runs on every processor of the family.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(infer_kernels PRIVATE avx2.c)
  set_source_files_properties(avx2.c TARGET_DIRECTORY infer_kernels PROPERTIES COMPILE_OPTIONS
                              "-mavx2;-mfma;-mf16c")
endif()

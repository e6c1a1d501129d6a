add_executable(bench_linear linear.c product.c)
target_link_libraries(bench_linear PRIVATE infer_kernels)

add_library(infer_kernel_rig OBJECT rig.c reference.c weights.c)
target_link_libraries(infer_kernel_rig PUBLIC infer_kernels PkgConfig::CMOCKA)

foreach(suite matmul)
  infer_add_test(kernels_${suite} test_${suite}.c LIBRARIES infer_kernel_rig infer_kernels)
endforeach()

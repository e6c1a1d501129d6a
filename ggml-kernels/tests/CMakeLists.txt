add_library(infer_kernel_rig OBJECT reference.c rig.c sequences.c weights.c)
target_link_libraries(infer_kernel_rig PUBLIC infer_kernels PkgConfig::CMOCKA)

foreach(suite attention linear matmul recurrent rows threads)
  infer_add_test(kernels_${suite} test_${suite}.c LIBRARIES infer_kernel_rig infer_kernels)
  set_tests_properties(kernels_${suite} PROPERTIES TIMEOUT 300) # a broken barrier hangs
endforeach()

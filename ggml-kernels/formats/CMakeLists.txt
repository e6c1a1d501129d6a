target_sources(infer_kernels PRIVATE blocks.c book_blocks.c codebooks.c decode.c encode.c fit_steps.c
                                     own_blocks.c rotation.c sparse.c types.c)
if(INFER_BUILD_TESTS)
  add_subdirectory(tests)
endif()

# The programs that bundle.sh adds to the kernels' suites. They need no library but glibc and OpenMP's.
add_executable(make_model make_model.c)
add_executable(compare_logits compare_logits.c)
add_executable(portable_infer $<TARGET_OBJECTS:infer> no_downloads.c no_server.c)
add_dependencies(portable_infer infer)

set(archives ${INFER_PCRE2_STATIC_LIBRARIES} ${INFER_UTF8PROC_STATIC_LIBRARIES} ${INFER_JANSSON_STATIC_LIBRARIES}
             ${NETTLE_STATIC_LIBRARIES} ${LIBEDIT_STATIC_LIBRARIES})
list(REMOVE_ITEM archives m dl pthread)
if(bsd IN_LIST archives)
  list(APPEND archives md) # which libedit.pc forgets
endif()
target_link_libraries(portable_infer PRIVATE $<TARGET_FILE:infer_tools> $<TARGET_FILE:infer_static>
                      -Wl,-Bstatic ${archives} -Wl,-Bdynamic OpenMP::OpenMP_C m ${CMAKE_DL_LIBS})
target_include_directories(portable_infer PRIVATE $<TARGET_PROPERTY:infer_tools,INTERFACE_INCLUDE_DIRECTORIES>)
# Not every system has those archives.
set_target_properties(portable_infer PROPERTIES EXCLUDE_FROM_ALL ON)

foreach(program make_model compare_logits)
  target_link_libraries(${program} PRIVATE infer_tools)
  target_link_options(${program} PRIVATE -Wl,--as-needed -Wl,--gc-sections)
endforeach()

infer_add_script_test(gpu_bundle test_bundle.py SANITIZED never_replaced divergence_decides random_models)

if(NOT TARGET infer-cuda)
  return()
endif()
add_custom_target(gpu_bundle DEPENDS infer-cuda portable_infer)
set(contents "$<TARGET_FILE:infer-cuda>\tlib/libinfer-cuda.so\n$<TARGET_FILE:portable_infer>\tbin/infer\n")
set(suites adapters attention caches chains experts linear matmul recurrent rows sparse_mlp sparse_weights)
list(TRANSFORM suites PREPEND test_kernels_)
foreach(program ${suites} test_cuda_runtime make_model compare_logits bench_cuda_attention bench_cuda_products
        bench_cuda_experts bench_cuda_mlp bench_cuda_step)
  if(TARGET ${program})
    add_dependencies(gpu_bundle ${program})
    string(APPEND contents "$<TARGET_FILE:${program}>\tbin/${program}\n")
  endif()
endforeach()
file(GENERATE OUTPUT contents.txt CONTENT "${contents}")

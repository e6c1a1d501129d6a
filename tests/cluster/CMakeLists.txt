add_library(test-sockets MODULE sockets.c)
set_target_properties(test-sockets PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(test-sockets PRIVATE ${PROJECT_SOURCE_DIR}/src)

infer_add_test(cluster_api test_api.c LIBRARIES test_host)
add_dependencies(test_cluster_api test-sockets)
add_test(NAME cluster_allocations COMMAND test_cluster_api --sweep)
infer_add_script_test(cluster_bits test_bits.py)
infer_add_script_test(cluster_failures test_failures.py)
set(suites cluster_api cluster_allocations cluster_bits cluster_failures)
set_property(TEST ${suites} APPEND PROPERTY ENVIRONMENT INFER_MPI_PLUGIN=$<TARGET_FILE:test-sockets>)

# MPI itself leaks, and its threads are hidden from the sanitizers.
if(TARGET infer-mpi AND NOT INFER_SANITIZE)
  find_package(MPI QUIET COMPONENTS C)
  add_executable(mpi_host mpi_host.c)
  set_target_properties(mpi_host PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(mpi_host PRIVATE infer_shared MPI::MPI_C)
  infer_add_script_test(cluster_mpirun test_mpirun.py)
  set_property(TEST cluster_mpirun APPEND PROPERTY ENVIRONMENT MPIRUN=${MPIEXEC_EXECUTABLE}
               INFER_TEST_HOST=$<TARGET_FILE:mpi_host>)
  list(APPEND suites cluster_mpirun)
endif()
set_tests_properties(${suites} PROPERTIES FIXTURES_REQUIRED tiny_adapters)

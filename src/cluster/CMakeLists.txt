target_sources(infer_objects PRIVATE cluster.c exchange.c joint.c letter.c remote.c task.c)

# The plug-in, libinfer-mpi.so.
option(INFER_MPI "Build the MPI plug-in if MPI is found" ${PROJECT_IS_TOP_LEVEL})
if(INFER_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(INFER_MPI AND MPI_C_FOUND)
  add_library(infer-mpi MODULE mpi.c)
  target_include_directories(infer-mpi PRIVATE ..)
  target_link_libraries(infer-mpi PRIVATE MPI::MPI_C)
endif()

target_sources(infer_objects PRIVATE error.c hash.c json.c mapped_file.c memory.c plugin.c resident.c
               sorted_index.c str.c utf8.c)

# Such as ../lib64. It is relative, so that an installed tree can move.
set(libraries ../lib)
if(INFER_INSTALL)
  file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
endif()
set_property(SOURCE plugin.c TARGET_DIRECTORY infer_objects PROPERTY COMPILE_DEFINITIONS
             LIBRARIES_FROM_PROGRAMS="${libraries}")

# The libraries and the header, and their descriptions for pkg-config and CMake.
include(CMakePackageConfigHelpers)

# What libinfer.a needs, as linker flags. Naming packages instead would make every user of the shared library
# install their headers, and -fopenmp would bring the runtime of the host's compiler rather than of ours.
set(folders ${INFER_PCRE2_STATIC_LIBRARY_DIRS} ${INFER_UTF8PROC_STATIC_LIBRARY_DIRS}
            ${INFER_JANSSON_STATIC_LIBRARY_DIRS})
list(REMOVE_ITEM folders ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES})
if(OpenMP_omp_LIBRARY) # LLVM's, which lies where only clang looks
  cmake_path(GET OpenMP_omp_LIBRARY PARENT_PATH folder)
  list(APPEND folders ${folder})
endif()
set(names ${INFER_PCRE2_STATIC_LIBRARIES} ${INFER_UTF8PROC_STATIC_LIBRARIES} ${INFER_JANSSON_STATIC_LIBRARIES}
          ${OpenMP_C_LIB_NAMES} ${CMAKE_DL_LIBS} m)
list(TRANSFORM folders PREPEND -L)
list(TRANSFORM names PREPEND -l)
set(static_flags ${folders} ${names})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/infer)
set_property(TARGET infer_shared PROPERTY EXPORT_NAME infer)
set_property(TARGET infer_static PROPERTY EXPORT_NAME static)
set_property(TARGET infer_static APPEND PROPERTY INTERFACE_LINK_LIBRARIES "$<INSTALL_INTERFACE:${static_flags}>")
install(TARGETS infer_shared infer_static EXPORT infer INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/src/include/infer.h TYPE INCLUDE)
install(EXPORT infer NAMESPACE infer:: FILE infer-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(infer-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES infer-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/infer-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH includes_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN static_flags " " static_flags)
configure_file(infer.pc.in infer.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/infer.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

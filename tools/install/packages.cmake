# `cpack` in the build's folder makes a tarball and, where dpkg can tell the dependencies, a .deb.
set(CPACK_GENERATOR TGZ)
find_program(INFER_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(INFER_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_CONTACT "The infer authors" CACHE STRING "The maintainer that the .deb names")
set(CPACK_PACKAGE_VENDOR "The infer authors")
set(CPACK_PACKAGE_FILE_NAME infer-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION "A C library, a program for the terminal, an OpenAI-compatible server and a quantizer.")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE
                                                WORLD_READ WORLD_EXECUTE) # whatever the umask

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# No link shows these: downloads need certificates, and calibration loads its libraries as it starts.
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_RECOMMENDS "ca-certificates, liblapacke, libopenblas0")
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_SUGGESTS "libjansson-dev, libpcre2-dev, libutf8proc-dev") # to link libinfer.a

# The MPI plug-in is a .deb of its own, so that only its users install MPI.
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_UNSPECIFIED_PACKAGE_NAME infer)
set(CPACK_DEBIAN_MPI_PACKAGE_DEPENDS "infer (= ${PROJECT_VERSION})")
set(CPACK_DEBIAN_MPI_DESCRIPTION "The plug-in that spreads a model over the ranks of an MPI job.")

set(CPACK_SOURCE_GENERATOR "")
include(CPack)

# A sanitized library would need sanitized consumers, and they would run no code that other suites do not.
if(INFER_SANITIZE OR NOT INFER_INSTALL)
  return()
endif()

set(environment "CC=${CMAKE_C_COMPILER}" "CMAKE=${CMAKE_COMMAND}" "CPACK=${CMAKE_CPACK_COMMAND}"
                "INFER_LIBDIR=${CMAKE_INSTALL_LIBDIR}")
foreach(suite tree consumers shells packages subproject)
  infer_add_script_test(install_${suite} test_${suite}.py)
  set_property(TEST install_${suite} APPEND PROPERTY ENVIRONMENT ${environment})
  set_tests_properties(install_${suite} PROPERTIES FIXTURES_REQUIRED tiny_models)
endforeach()
# Each installation writes its manifest into the build's folder.
set_tests_properties(install_tree install_consumers install_shells install_packages PROPERTIES RESOURCE_LOCK manifest)

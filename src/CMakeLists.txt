# libinfer: one set of objects, linked as a static and as a shared library.
add_library(infer_objects OBJECT)
target_include_directories(infer_objects PRIVATE include . ${PROJECT_SOURCE_DIR})
target_include_directories(infer_objects SYSTEM PRIVATE ${INFER_XXHASH_INCLUDE_DIRS})
set(dependencies PkgConfig::INFER_PCRE2 PkgConfig::INFER_UTF8PROC PkgConfig::INFER_JANSSON OpenMP::OpenMP_C
                 ${CMAKE_DL_LIBS} m)
target_link_libraries(infer_objects PRIVATE infer_kernels ${dependencies})

foreach(module base gguf text sample kv cluster graph engine)
  add_subdirectory(${module})
endforeach()

add_library(infer_static STATIC $<TARGET_OBJECTS:infer_objects> $<TARGET_OBJECTS:infer_kernels>)
add_library(infer_shared SHARED $<TARGET_OBJECTS:infer_objects> $<TARGET_OBJECTS:infer_kernels>)
foreach(library infer_static infer_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME infer)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE "$<BUILD_INTERFACE:${dependencies}>")
endforeach()
set_target_properties(infer_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# OpenMP's workers outlive every model, and would crash if dlclose took their runtime away.
target_link_options(infer_shared PRIVATE LINKER:-z,nodelete)
add_library(infer::infer ALIAS infer_shared)
add_library(infer::static ALIAS infer_static)

# The static library with its private headers, for the tools and the tests.
add_library(infer_internal INTERFACE)
target_include_directories(infer_internal INTERFACE . ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/ggml-kernels)
target_link_libraries(infer_internal INTERFACE infer_static ${dependencies})

# The page's files become C arrays when the build is configured, and a change to one configures it again.
set(arrays "")
foreach(file index.html icon.svg page.css page.js client.js prose.js transcript.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} digits HEX)
  string(REGEX REPLACE ".." "0x\\0," bytes "${digits}")
  string(MAKE_C_IDENTIFIER ${file} name)
  string(APPEND arrays "static const unsigned char ${name}[] = {${bytes}};\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "${arrays}" @ONLY)

target_sources(infer PRIVATE page.c)
set_source_files_properties(page.c TARGET_DIRECTORY infer PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

# The programs, with their completions and man pages.
install(TARGETS infer quantize)

# One script for each shell serves both programs, by asking them.
set(data ${CMAKE_INSTALL_DATAROOTDIR})
foreach(program infer quantize)
  install(FILES completions/infer.bash DESTINATION ${data}/bash-completion/completions RENAME ${program})
  install(FILES completions/infer.fish DESTINATION ${data}/fish/vendor_completions.d RENAME ${program}.fish)
endforeach()
if(EXISTS /etc/debian_version AND NOT CMAKE_CROSSCOMPILING) # under /usr, its zsh looks only here
  install(FILES completions/infer.zsh DESTINATION ${data}/zsh/vendor-completions RENAME _infer)
endif()
install(FILES completions/infer.zsh DESTINATION ${data}/zsh/site-functions RENAME _infer)

# The programs print their own pages, so a cross build has none.
if(NOT CMAKE_CROSSCOMPILING)
  set(pages ${CMAKE_CURRENT_BINARY_DIR}/man1)
  add_custom_command(
    OUTPUT ${pages}/quantize.1 # the last to be written
    COMMAND ${CMAKE_COMMAND} -DINFER=$<TARGET_FILE:infer> -DQUANTIZE=$<TARGET_FILE:quantize> -DFOLDER=${pages}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/write_man_pages.cmake
    DEPENDS infer quantize write_man_pages.cmake
    VERBATIM)
  add_custom_target(infer_man_pages ALL DEPENDS ${pages}/quantize.1)
  install(DIRECTORY ${pages} TYPE MAN)
endif()

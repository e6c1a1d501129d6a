pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

add_executable(infer
  main.c command.c input.c output.c
  generate.c session.c chat.c line_editor.c
  bench.c workload.c peer.c profile.c
  inspect.c logits.c perplexity.c template.c tokenize.c)
target_link_libraries(infer PRIVATE infer_tools PkgConfig::LIBEDIT)

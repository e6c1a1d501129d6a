pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

add_executable(infer
  main.c command.c adapter_flags.c cache_flags.c input.c mpi_flags.c output.c template_flags.c
  generate.c session.c chat.c constraint_flags.c draft_flags.c line_editor.c prompt_cache.c sampling_flags.c
  embed.c rerank.c texts.c
  bench/bench.c bench/peer.c bench/profile.c bench/report.c bench/workload.c
  inspect.c logits.c needle.c perplexity.c template.c tokenize.c)
target_link_libraries(infer PRIVATE infer_tools PkgConfig::LIBEDIT)
add_subdirectory(serve)

pkg_check_modules(MICROHTTPD REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71)
pkg_check_modules(NETTLE REQUIRED IMPORTED_TARGET nettle)
find_package(Threads REQUIRED)

# A library, so that a program made of infer's objects can go without it.
add_library(infer_serve STATIC
  serve.c driver.c workers.c queue.c postbox.c exchange.c metrics.c
  network.c http.c gate.c responses.c access.c sockets.c routes.c
  fields.c writer.c inputs.c settings.c adapters.c
  generation.c chats.c completions.c logprobs.c embeddings.c tokens.c)
target_link_libraries(infer_serve PRIVATE infer_tools PkgConfig::MICROHTTPD PkgConfig::NETTLE Threads::Threads)
target_link_libraries(infer PRIVATE infer_serve)
add_subdirectory(page)

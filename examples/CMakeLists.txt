# They see only infer.h. Some link the shared library and one the static, so that both stay usable.
add_executable(example_generate generate.c)
target_link_libraries(example_generate PRIVATE infer_shared)

add_executable(example_embed embed.c)
target_link_libraries(example_embed PRIVATE infer_shared)

add_executable(example_batch batch.c)
target_link_libraries(example_batch PRIVATE infer_static)

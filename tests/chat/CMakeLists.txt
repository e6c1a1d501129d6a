find_package(Threads REQUIRED)
add_library(chat_test_support STATIC render.c)
target_link_libraries(chat_test_support PUBLIC test_support)

infer_add_test(chat_answers test_answers.c LIBRARIES chat_test_support)
infer_add_test(chat_requests test_requests.c LIBRARIES chat_test_support)
infer_add_test(chat_limits test_limits.c LIBRARIES chat_test_support Threads::Threads)

add_executable(render_pairs render_pairs.c)
set_target_properties(render_pairs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(render_pairs PRIVATE chat_test_support)
infer_add_script_test(chat_oracle test_oracle.py SLOW)

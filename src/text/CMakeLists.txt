target_sources(infer_objects PRIVATE chat.c chat_request.c chat_rewrites.c reply.c tokenizer.c)
add_subdirectory(calls)
add_subdirectory(jinja)
add_subdirectory(tokenizer)

target_sources(infer_objects PRIVATE
  run.c string.c value.c number.c print.c format.c json.c operators.c
  lexer.c parser.c evaluate.c execute.c
  builtins.c functions.c tests.c scalar_filters.c sequence_filters.c string_methods.c container_methods.c)

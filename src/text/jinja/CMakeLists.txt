target_sources(infer_objects PRIVATE
  run.c characters.c string.c value.c number.c print.c format.c json.c operators.c
  lexer.c parser.c scoping.c evaluate.c execute.c
  builtins.c generator.c functions.c tests.c string_methods.c container_methods.c
  scalar_filters.c sequence_filters.c web_filters.c wrapping_filters.c)

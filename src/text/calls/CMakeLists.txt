target_sources(infer_objects PRIVATE argument_grammar.c arguments.c deltas.c formats.c grammar.c parser.c patterns.c
               rules.c value_types.c)

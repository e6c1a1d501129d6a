target_sources(infer_objects PRIVATE
  analysis.c builder.c interner.c terminals.c token_table.c
  matcher.c parser.c
  free_text.c gbnf.c pattern.c terms.c
  formats.c json_syntax.c numbers.c pointer.c
  schema.c schema_exclusions.c schema_plan.c schema_set.c schema_values.c)

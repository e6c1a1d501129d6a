target_sources(infer_objects PRIVATE identify.c index.c open.c override.c parse.c values.c writer.c)

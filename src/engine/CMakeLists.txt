target_sources(infer_objects PRIVATE device.c engine.c generate.c model.c options.c plan.c profile.c prompt.c
               request.c scheduler.c weights.c)

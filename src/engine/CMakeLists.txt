target_sources(infer_objects PRIVATE device.c engine.c fit.c generate.c model.c options.c placement.c plan.c
               profile.c prompt.c request.c scheduler.c weights.c)

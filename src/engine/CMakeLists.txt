target_sources(infer_objects PRIVATE caches.c device.c engine.c fit.c generate.c key_bases.c model.c options.c origin.c
               placement.c plan.c profile.c prompt.c request.c scheduler.c sparsity.c weights.c)

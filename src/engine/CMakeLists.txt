target_sources(infer_objects PRIVATE adapter.c adapter_weights.c cluster.c follower.c spread.c)
target_sources(infer_objects PRIVATE caches.c device.c draft_model.c embed.c engine.c fit.c generate.c grammar.c
               guesses.c key_bases.c model.c ngrams.c options.c origin.c placement.c plan.c pooling.c profile.c prompt.c
               request.c runner.c scheduler.c sparsity.c speculation.c weights.c)

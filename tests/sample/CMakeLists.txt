infer_add_test(sampler test_sampler.c LIBRARIES test_support)
infer_add_test(reply test_reply.c LIBRARIES test_support)

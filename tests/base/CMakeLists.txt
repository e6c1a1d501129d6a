infer_add_test(base test_base.c LIBRARIES test_support)

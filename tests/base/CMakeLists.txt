infer_add_test(base test_base.c LIBRARIES test_support)
infer_add_test(json test_json.c LIBRARIES test_support)
target_link_options(test_json PRIVATE LINKER:--wrap=malloc)

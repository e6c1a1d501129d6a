# All but the command line. It is a library so that tests can link it.
add_library(infer_quantize STATIC)
target_link_libraries(infer_quantize PUBLIC infer_tools)
target_sources(infer_quantize PRIVATE importance.c inputs.c report.c score.c stage.c stage_ops.c steps.c stream.c)

add_executable(quantize main.c)
target_link_libraries(quantize PRIVATE infer_quantize)

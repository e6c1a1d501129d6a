# All but the command line. It is a library so that tests can link it.
add_library(infer_quantize STATIC)
target_link_libraries(infer_quantize PUBLIC infer_tools)
target_sources(infer_quantize PRIVATE importance.c inputs.c report.c score.c stage.c stage_ops.c steps.c stream.c)

# Calibration.
pkg_check_modules(ALGEBRA REQUIRED IMPORTED_TARGET openblas lapacke)
target_sources(infer_quantize PRIVATE algebra.c calibrate.c calibrate_op.c feedback.c gptq.c journal.c moments.c)
target_link_libraries(infer_quantize PRIVATE PkgConfig::ALGEBRA)

add_executable(quantize main.c)
target_link_libraries(quantize PRIVATE infer_quantize)

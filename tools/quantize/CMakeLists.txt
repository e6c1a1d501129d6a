# All but the command line. It is a library so that tests can link it.
add_library(infer_quantize STATIC)
target_link_libraries(infer_quantize PUBLIC infer_tools)
target_sources(infer_quantize PRIVATE importance.c inputs.c probes.c report.c score.c stage.c stage_ops.c steps.c stream.c
                                      sublayers.c)

# Calibration. algebra.c loads the libraries itself.
pkg_check_modules(ALGEBRA REQUIRED openblas lapacke)
target_sources(infer_quantize PRIVATE algebra.c calibrate.c calibrate_op.c feedback.c gptq.c journal.c moments.c
                                      thresholds.c)
target_include_directories(infer_quantize SYSTEM PRIVATE ${ALGEBRA_INCLUDE_DIRS})
target_link_libraries(infer_quantize PRIVATE ${CMAKE_DL_LIBS})

# Choosing types by measuring.
target_sources(infer_quantize PRIVATE budget.c choose.c knapsack.c sample_text.c sensitivity.c survey.c trial.c)

# Dropping sublayers, and pruning.
target_sources(infer_quantize PRIVATE drop.c drop_gate_norm.c drop_kl.c sparse_types.c)

# Converting PEFT's adapters.
target_sources(infer_quantize PRIVATE adapter.c)

add_executable(quantize main.c)
target_link_libraries(quantize PRIVATE infer_quantize)

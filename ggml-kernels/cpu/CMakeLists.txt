target_sources(infer_kernels PRIVATE backend.c features.c generic.c layers.c limits.c machine.c matmul.c numa.c
               panel.c self_check.c system.c team.c
               ops/attention.c ops/experts.c ops/linear.c ops/recurrent.c ops/rows.c)

include(CheckCSourceCompiles)

# add_layer(NAME MACRO FLAGS...): the layer is built if the compiler defines MACRO under those flags. Only its own
# file gets them, so one binary runs on every processor of the family.
function(add_layer name macro)
  string(TOUPPER ${name} id)
  set(probe "#ifndef ${macro}\n#error\n#endif\nint main(void) { return 0; }")
  set(CMAKE_REQUIRED_QUIET ON)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_c_source_compiles("${probe}" INFER_COMPILER_HAS_${id})
  set(is_built ${INFER_COMPILER_HAS_${id}})
  if(NOT is_built)
    message(WARNING "The ${name} kernels are left out, since the compiler lacks ${CMAKE_REQUIRED_FLAGS}")
  elseif(INFER_HOST_LAYERS_ONLY)
    set(CMAKE_REQUIRED_FLAGS ${host_flag})
    check_c_source_compiles("${probe}" INFER_HOST_HAS_${id})
    set(is_built ${INFER_HOST_HAS_${id}})
  endif()
  if(is_built)
    target_sources(infer_kernels PRIVATE ${name}.c)
    set_property(SOURCE ${name}.c TARGET_DIRECTORY infer_kernels PROPERTY COMPILE_OPTIONS ${ARGN})
  endif()
  set_property(SOURCE layers.c TARGET_DIRECTORY infer_kernels APPEND PROPERTY COMPILE_DEFINITIONS
               HAS_${id}=$<BOOL:${is_built}>)
  set_property(TARGET infer_kernels APPEND PROPERTY LAYERS ${name})
endfunction()

set_property(TARGET infer_kernels PROPERTY LAYERS generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(host_flag -march=native)
  set(avx2 -mavx2 -mfma -mf16c)
  add_layer(avx2 __AVX2__ ${avx2})
endif()

target_sources(infer_kernels PRIVATE adapters.c backend.c by_column.c by_row.c features.c inputs.c layers/generic.c
               layers.c limits.c machine.c matmul.c numa.c page.c panel.c sparse_panel.c supply.c system.c tally.c team.c
               ops/attention.c ops/by_head.c ops/experts.c ops/heads.c ops/linear.c ops/recurrent.c ops/rows.c
               ops/sparse.c ops/sparse_mlp.c)

include(CheckCSourceCompiles)

# add_layer(NAME MACRO INSTRUCTION FLAGS...): the layer is built if, under those flags, the compiler defines MACRO
# and the assembler knows INSTRUCTION. Only its own file gets them, so one binary runs on every processor of the
# family.
function(add_layer name macro instruction)
  string(TOUPPER ${name} id)
  set(probe "#if !(${macro})\n#error\n#endif\nint main(void) { __asm__(\"${instruction}\"); }")
  set(CMAKE_REQUIRED_QUIET ON)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_c_source_compiles("${probe}" INFER_COMPILER_HAS_${id})
  set(CMAKE_REQUIRED_FLAGS ${host_flag})
  check_c_source_compiles("${probe}" INFER_HOST_HAS_${id})
  set(is_built ${INFER_COMPILER_HAS_${id}})
  if(INFER_GENERIC_LAYER_ONLY)
    set(is_built FALSE)
  elseif(NOT is_built)
    message(WARNING "The ${name} kernels are left out, since the compiler or assembler is too old for them")
  elseif(INFER_HOST_LAYERS_ONLY)
    set(is_built ${INFER_HOST_HAS_${id}})
  endif()
  if(is_built)
    target_sources(infer_kernels PRIVATE layers/${name}.c)
    set_property(SOURCE layers/${name}.c TARGET_DIRECTORY infer_kernels PROPERTY COMPILE_OPTIONS ${ARGN})
  endif()
  set_property(SOURCE layers.c TARGET_DIRECTORY infer_kernels APPEND PROPERTY COMPILE_DEFINITIONS
               HAS_${id}=$<BOOL:${is_built}>)
  set_property(TARGET infer_kernels APPEND PROPERTY LAYERS ${name})
endfunction()

set_property(TARGET infer_kernels PROPERTY LAYERS generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(host_flag -march=native)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_layer(avx2 __AVX2__ "vpabsb %ymm0, %ymm0" ${avx2})
  add_layer(avxvnni __AVXVNNI__ "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" ${avx2} -mavxvnni)
  add_layer(avx512bw __AVX512BW__ "vpabsb %zmm0, %zmm0" ${avx512})
  add_layer(avx512vnni __AVX512VNNI__ "vpdpbusd %zmm0, %zmm0, %zmm0" ${avx512} -mavx512vnni)
  list(APPEND avx512 -mavx512vnni -mavx512bf16 -mavx512vbmi -mavx512vbmi2)
  add_layer(avx512 "__AVX512BF16__ && __AVX512VBMI2__" "vdpbf16ps %zmm0, %zmm0, %zmm0" ${avx512})
  add_layer(amx "__AMX_BF16__ || __AMXBF16__" "tilerelease" ${avx512}
            -mamx-tile -mamx-int8 -mamx-bf16) # clang 14 spells the macro the second way
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(host_flag -mcpu=native)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    set(tuning -fno-schedule-insns) # it would hoist a whole tile's loads, and then spill them
  endif()
  add_layer(neon __ARM_NEON "abs v0.16b, v0.16b" ${tuning})
  add_layer(dotprod __ARM_FEATURE_DOTPROD "sdot v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod ${tuning})
  add_layer(i8mm __ARM_FEATURE_MATMUL_INT8 "smmla v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod+i8mm ${tuning})
endif()

add_library(small_cmocka STATIC cmocka.c)
target_include_directories(small_cmocka PUBLIC .)
add_library(PkgConfig::CMOCKA ALIAS small_cmocka)

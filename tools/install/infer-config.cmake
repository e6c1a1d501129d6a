# Defines infer::infer, the shared library, and infer::static.
include("${CMAKE_CURRENT_LIST_DIR}/infer-targets.cmake")

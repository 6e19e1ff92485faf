# Cuts the source build of oneDNN down to what batch norm needs. `onednn-src` has no option for that,
# but CMake reads the file that CMAKE_TOOLCHAIN_FILE names before anything else.
set(ONEDNN_ENABLE_PRIMITIVE "BATCH_NORMALIZATION;BINARY;ELTWISE;REORDER" CACHE STRING "")
set(ONEDNN_ENABLE_GEMM_KERNELS_ISA NONE CACHE STRING "")
set(ONEDNN_ENABLE_ITT_TASKS OFF CACHE BOOL "")
set(ONEDNN_ENABLE_JIT_PROFILING OFF CACHE BOOL "")

# $CMAKE_TOOLCHAIN_FILE names this, so that any build of fp8kernels is one for the emulator.
set(CMAKE_PROJECT_fp8kernels_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/emulator.cmake)

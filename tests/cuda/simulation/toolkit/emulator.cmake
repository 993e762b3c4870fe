# Makes fp8kernels' own CMakeLists.txt compile its .cu files with the host compiler.
set(CMAKE_CUDA_COMPILER ${CMAKE_CURRENT_LIST_DIR}/bin/nvcc)
macro(enable_language)
endmacro()

# Every load and store calls a function, which device/runtime.cpp has.
set(options -O2 -Wno-unknown-pragmas -fno-strict-aliasing -fsanitize=kernel-address
  --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
file(GLOB sources ${PROJECT_SOURCE_DIR}/cuda/*.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}"
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_LIST_DIR}/emulator)
link_libraries(${CMAKE_CURRENT_LIST_DIR}/lib/libsimulated_gpu.so)
set(CMAKE_INSTALL_RPATH ${CMAKE_CURRENT_LIST_DIR}/lib)

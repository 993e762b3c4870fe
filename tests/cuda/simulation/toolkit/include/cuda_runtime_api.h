// All that the binding needs of CUDA's runtime.
#pragma once

using cudaStream_t = struct CUstream_st*;

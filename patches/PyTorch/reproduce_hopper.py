"""torch.utils.cpp_extension must give nvcc the right flags for Ada and Hopper."""

import os
import sys

from torch.utils.cpp_extension import _get_cuda_arch_flags

os.environ["TORCH_CUDA_ARCH_LIST"] = "8.0;8.9;9.0+PTX;9.0a"
expected = {f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in ("80", "89", "90", "90a")}
expected.add("-gencode=arch=compute_90,code=compute_90")
flags = set(_get_cuda_arch_flags())
if flags != expected:
    sys.exit(f"the flags differ in {sorted(flags ^ expected)}")

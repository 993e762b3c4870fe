// TORCH_RELEASE is 111 for PyTorch 1.11, and 213 for 2.13.
#pragma once

#include <torch/csrc/api/include/torch/version.h>

#define TORCH_RELEASE (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

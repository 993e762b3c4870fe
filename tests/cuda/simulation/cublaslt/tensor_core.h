// How the FP8 tensor cores of an H100 and of Ada add.
//
// The model is that of Faizan Khattak and Mantas Mikaitis, "Accurate Models of NVIDIA Tensor
// Cores" (arXiv 2512.07004). A core takes a group of products and the running sum. It cuts each of
// them toward zero, 13 bits below the largest exponent among them, adds exactly, and cuts the sum
// to 13 fraction bits. A product's exponent is the sum of its factors' exponents.
#pragma once

#include <cstdint>

extern "C" {

struct TensorCoreOperand {
  const float* values;  // rows x depth, each exact in its FP8 format
  int64_t rows;
  int64_t stride;         // from one row to the next
  float smallest_normal;  // whose exponent a subnormal counts with
};

// 32 on an H100 and 16 on Ada. Newer cards have a wider accumulator, and get the H100's here.
int tensor_core_group(int capability);

// Adds a * transpose(b) to `sums`, which is a.rows x b.rows, by one chain of instructions.
void tensor_core_accumulate(const TensorCoreOperand* a, const TensorCoreOperand* b, int64_t depth,
                            int group, float* sums);

// The products after which the double moves a sum to float32, unless it accumulates fast. That
// cuBLASLt does the same is an assumption, which `ci/gpu-check double` tests on a real card.
int tensor_core_promotion_interval();
}

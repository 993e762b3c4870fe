/* FP8 casts on CPU and CUDA behind a C ABI. Nothing here knows of PyTorch.
 *
 * Data is dense and row-major, aligned to its element size, and lives where the context's path
 * runs. Inputs and outputs must not overlap. CUDA calls only enqueue work on the context's stream.
 * A function that returns `fp8k_error` gives NULL on success and a static message otherwise.
 */
#ifndef FP8KERNELS_H
#define FP8KERNELS_H

#include <stdint.h>

/* Raised whenever a declaration changes. It is also the number in the library's soname. */
#define FP8K_ABI_VERSION 1

#define FP8K_MAX_MARGIN 23

#define FP8K_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef const char* fp8k_error;

typedef enum { FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16 } fp8k_dtype;

typedef enum { FP8K_E4M3, FP8K_E5M2 } fp8k_format;

/* Every path gives the same bytes. For one kind of device, a later path is a faster one. */
typedef enum {
  FP8K_CPU_PORTABLE,
  FP8K_CPU_AVX2,
  FP8K_CPU_AVX512,
  FP8K_CUDA_INTEGER,
  FP8K_CUDA_HARDWARE
} fp8k_path;

typedef void (*fp8k_task)(const void* data, int64_t begin, int64_t end);

typedef struct {
  fp8k_path path;
  /* CPU: runs `task` on disjoint ranges that cover [0, count), and returns when all are done.
   * The caller's threads do the work; with NULL, the calling thread does it all. */
  void (*parallel_for)(int64_t count, fp8k_task task, const void* data);
  /* CUDA: the device, which the call makes current, and a cudaStream_t of that device. */
  int32_t device;
  void* stream;
} fp8k_context;

typedef struct {
  const void* x; /* rows x cols */
  fp8k_dtype dtype;
  fp8k_format format;
  int64_t rows;
  int64_t cols;
  /* With a given scale, `x` is read once. With NULL, a first pass finds the amax, and the scale
   * comes from it and the next two fields. */
  const float* given_scale;
  int32_t margin;
  int32_t power_of_two;
  uint8_t* codes;   /* rows x cols; may be NULL if codes_t is not */
  uint8_t* codes_t; /* cols x rows, or NULL */
  float* scale;
  float* scale_inv;
  float* amax;
} fp8k_quantize_args;

typedef struct {
  const uint8_t* codes;
  fp8k_format format;
  int64_t count;
  const float* scale_inv;
  void* out;
  fp8k_dtype dtype;
} fp8k_dequantize_args;

FP8K_API int32_t fp8k_abi_version(void);

/* NULL if `path` can run here, else the reason. `device` matters for the CUDA paths only. */
FP8K_API fp8k_error fp8k_check_path(fp8k_path path, int32_t device);

/* The largest magnitude: 0 for no elements, NaN if any element is NaN. */
FP8K_API fp8k_error fp8k_amax(const fp8k_context* context, const void* x, fp8k_dtype dtype,
                              int64_t count, float* amax);

FP8K_API fp8k_error fp8k_quantize(const fp8k_context* context, const fp8k_quantize_args* args);

FP8K_API fp8k_error fp8k_dequantize(const fp8k_context* context, const fp8k_dequantize_args* args);

FP8K_API fp8k_error fp8k_transpose(const fp8k_context* context, const uint8_t* codes, int64_t rows,
                                   int64_t cols, uint8_t* codes_t);

#ifdef __cplusplus
}
#endif

#endif

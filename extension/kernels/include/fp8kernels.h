/* FP8 quantization and GEMMs on CPU and CUDA behind a C ABI. Nothing here knows of PyTorch.
 *
 * Data is dense and row-major, aligned to its element size, and lives where the context's path
 * runs. Inputs and outputs must not overlap. CUDA calls only enqueue work on the context's stream.
 * A function that returns `fp8k_error` gives NULL on success and a static message otherwise.
 */
#ifndef FP8KERNELS_H
#define FP8KERNELS_H

#include <stdint.h>

/* Increase it when a released declaration changes, not for a new op. It is in the soname. */
#define FP8K_ABI_VERSION 5

#define FP8K_MAX_MARGIN 23

#define FP8K_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef const char* fp8k_error;

typedef enum { FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16 } fp8k_dtype;

typedef enum { FP8K_E4M3, FP8K_E5M2 } fp8k_format;

/* A path is a kind of device and an instruction set. All paths give the same FP8 bytes. For one
 * kind of device, of the paths that can run, a later one is a faster one. */
typedef enum {
  FP8K_CPU_PORTABLE,
  FP8K_CPU_AVX2,
  FP8K_CPU_AVX512,
  FP8K_CPU_NEON,
  FP8K_CUDA_INTEGER,
  FP8K_CUDA_HARDWARE
} fp8k_path;

typedef void (*fp8k_task)(const void* data, int64_t begin, int64_t end);

/* Where and how a call runs. */
typedef struct {
  fp8k_path path;
  /* CPU: runs `task` on disjoint ranges that cover [0, count), and returns when all are done.
   * The caller's threads do the work; with NULL, the calling thread does it all. */
  void (*parallel_for)(int64_t count, fp8k_task task, const void* data);
  /* CUDA: the device, which the call makes current, and a cudaStream_t of that device. */
  int32_t device;
  void* stream;
  /* NULL, or a flag where the path runs. While any of its bits is set, a call changes nothing, so a
   * CUDA graph can hold work that only some replays need. fp8k_matmul does not take one. */
  const uint32_t* skip;
  /* CUDA: as many words as the op asks for, aligned to 16 bytes, that only this stream uses. Each
   * kernel finds them zero and leaves them so, which saves a launch to clear its counters. */
  uint32_t* zeros;
} fp8k_context;

#define FP8K_ZEROS(rows, cols) (16 + (rows) + 2 * (cols))

/* The shape of the blocks that share a scale; those at the edges may be smaller. Scales and amaxes
 * are row-major grids with one number for each block. 0 x 0 means one scale for all. */
typedef struct {
  int64_t rows;
  int64_t cols;
} fp8k_block;

/* Finds the largest magnitude: 0 for no elements, NaN if any element is NaN. On a GPU it needs
 * FP8K_ZEROS(0, 0). */
typedef struct {
  const void* x;
  fp8k_dtype dtype;
  int64_t count;
  float* amax;
} fp8k_amax_args;

/* Casts x * scale to FP8, and gives each block's scale, inverse scale and amax. With one scale, on
 * a GPU it needs FP8K_ZEROS(0, 0). */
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
  uint8_t* data;   /* rows x cols; with one scale, may be NULL if data_t is not */
  uint8_t* data_t; /* cols x rows, or NULL */
  float* scale;
  float* scale_inv;
  float* amax;
  fp8k_block block;
  /* With one scale only. A given scale of 0 then counts as none, and an amax that is not finite
   * makes scale_inv NaN under a given scale too. */
  int32_t delayed;
} fp8k_quantize_args;

/* out = data * scale_inv */
typedef struct {
  const uint8_t* data; /* rows x cols */
  fp8k_format format;
  int64_t rows;
  int64_t cols;
  const float* scale_inv; /* with one scale, NULL means 1 */
  void* out;
  fp8k_dtype dtype;
  fp8k_block block;
} fp8k_dequantize_args;

/* Transposes FP8 data. */
typedef struct {
  const uint8_t* data; /* rows x cols */
  int64_t rows;
  int64_t cols;
  uint8_t* data_t;
} fp8k_transpose_args;

/* out = x * row_scale * col_scale + bias, in float32 and in that order. */
typedef struct {
  const void* x; /* rows x cols */
  fp8k_dtype dtype;
  int64_t rows;
  int64_t cols;
  const float* row_scale; /* NULL for 1 */
  const float* col_scale;
  int32_t scale_each_row; /* else the scale is one number */
  int32_t scale_each_col;
  const float* bias; /* for each column, or NULL */
  void* out;         /* on the CPU it may be x, if the types are equal */
  fp8k_dtype out_dtype;
} fp8k_rescale_args;

/* The statistics of a quantization. The last two are fractions of a sample of its elements. */
enum {
  FP8K_STATS_AMAX,
  FP8K_STATS_SCALE, /* the smallest */
  FP8K_STATS_SATURATED,
  FP8K_STATS_FLUSHED,
  FP8K_STATS_SIZE
};

/* Records the amax of a finished fp8k_quantize for delayed scaling, and samples its statistics. */
typedef struct {
  fp8k_quantize_args quantized; /* its data and scale_inv are not read */
  float* pending;               /* NULL, or raised to the tensor's amax if that is finite */
  float* stats;                 /* NULL, or FP8K_STATS_SIZE numbers */
} fp8k_observe_args;

/* The state of delayed scaling has a row each for a layer's input, weight and gradient. A row holds
 * these fields, then a ring of past amaxes in which the cursor marks the oldest. */
enum {
  FP8K_STATE_VERSION,
  FP8K_STATE_CURSOR,
  FP8K_STATE_SCALE,
  FP8K_STATE_PENDING,
  FP8K_STATE_RING
};
#define FP8K_STATE_ROWS 3

typedef struct {
  float* state;
  int32_t length;          /* of each ring */
  uint8_t gradient_format; /* the other two are E4M3 */
  uint8_t margin;
  uint8_t power_of_two;
} fp8k_history;

/* Ends a step. A pending amax above 0 replaces the oldest in its ring, and each scale then comes
 * from its ring's maximum, or is 0 if that is. */
typedef struct {
  const fp8k_history* histories; /* in host memory */
  int64_t count;
} fp8k_update_histories_args;

/* The bytes that share a checksum. */
#define FP8K_CHECKSUM_CHUNK 4096

/* Tells whether memory has changed since the last call, by replacing its checksums. */
typedef struct {
  const void* x;    /* aligned to 2 bytes */
  int64_t bytes;    /* even */
  uint64_t* sums;   /* one for each chunk; the last chunk is padded with zeros */
  float* unchanged; /* becomes 0 if any sum differs from the one that it replaces */
} fp8k_checksum_args;

/* out = x * transpose(weight) + bias, summed in float32. The weight is E4M3, and is decoded as it
 * is read, so this is for a few tokens. On a GPU, k and block.cols must be multiples of 16, and
 * `x` and `data` aligned to 16 bytes. */
typedef struct {
  const void* x;    /* tokens x k */
  fp8k_dtype dtype; /* also of bias and out */
  int64_t tokens;
  int64_t k;
  int64_t rows;
  const uint8_t* data; /* rows x k */
  const float* scale_inv;
  fp8k_block block;
  const void* bias; /* NULL, or one for each row */
  void* out;        /* tokens x rows */
} fp8k_linear_args;

/* The layouts of inverse scales that cuBLASLt takes. With L = ceil(k / 128), 1X128 is L x rows,
 * and 128X128 is ceil(rows / 128) x (L rounded up to a multiple of 4). */
typedef enum { FP8K_PER_TENSOR, FP8K_PER_ROW, FP8K_PER_1X128, FP8K_PER_128X128 } fp8k_scaling;

/* RMSNorm, or with `centered` LayerNorm: normalized * (weight + weight_offset) + bias. */
typedef struct {
  const void* x; /* rows x cols */
  fp8k_dtype dtype;
  const void* weight; /* NULL, or one for each column, as is the bias */
  const void* bias;
  fp8k_dtype weight_dtype;
  float weight_offset;
  float eps;
  int32_t centered;
  /* Written for fp8k_norm_backward: */
  float* moments;      /* rows x 2: the mean, and the inverse of the standard deviation */
  uint8_t* normalized; /* NULL, or rows x cols in E4M3, under a scale that follows from cols */
} fp8k_norm;

typedef enum {
  FP8K_SILU,
  FP8K_GELU,
  FP8K_GELU_TANH,
  FP8K_QUICK_GELU,
  FP8K_RELU,
  FP8K_RELU_SQUARED
} fp8k_function;

#define FP8K_DERIVATIVE_BLOCK 64

/* function(inputs[0]), times inputs[1] unless that is NULL. They have the type of the result. */
typedef struct {
  fp8k_function function;
  const void* inputs[2];
  int64_t stride; /* from row to row of each */
  /* NULL, or written for fp8k_activation_backward: the result's derivative by each input, one after
   * the other, as rows x cols in E4M3 with a scale for each 1 x FP8K_DERIVATIVE_BLOCK. */
  uint8_t* derivatives;
  float* scale_inv;
} fp8k_activation;

/* A matrix, quantized for a GEMM that contracts one of its axes. */
typedef struct {
  uint8_t* data; /* NULL if it is not wanted */
  float* scale_inv;
} fp8k_quantized;

/* Quantizes a layer's input, weight or gradient for the GEMMs along both of its axes. On a GPU it
 * is one launch, or two with a norm, and needs FP8K_ZEROS(padded_rows, cols). */
typedef struct {
  void* x; /* rows x cols */
  fp8k_dtype dtype;
  int64_t rows;
  int64_t cols;
  /* With one of these, x is not an input: it is computed, stored and quantized. */
  const fp8k_norm* norm;
  const fp8k_activation* activation;

  fp8k_format format;
  fp8k_scaling scaling; /* a row or a block runs along the contracted axis */
  int32_t margin;
  int32_t power_of_two;
  const float* delayed_scale; /* NULL, or as given_scale with `delayed` in fp8k_quantize_args */
  int64_t padded_rows;        /* of the results, which have zeros from `rows` on */
  /* If set, the contracted axis of the data is last, and the scales are as fp8k_scaling says.
   * Otherwise the data is in the order of x, and the scales are row-major grids. */
  int32_t for_tensor_cores;
  fp8k_quantized along[2]; /* by the contracted axis */

  /* The rest may be NULL. It is small work that would otherwise take launches of its own. */
  float* stats;      /* FP8K_STATS_SIZE numbers, of along[1] if that is wanted */
  float* pending;    /* raised to the amax if that is finite */
  void* column_sums; /* of x, added in float32 */
  fp8k_dtype sums_dtype;
  float* partial_sums; /* room for them on a GPU: ceil(padded_rows / 128) x cols */
  struct {
    const float* stats; /* those above, or an earlier call's */
    float* copy;
    float* pending; /* NULL, or raised to their amax if that is finite */
  } record;
  struct {
    const void* from;
    fp8k_dtype from_dtype;
    void* to;
    fp8k_dtype to_dtype;
    int64_t count;
  } convert;
} fp8k_quantize_operand_args;

/* Gives each group of rows room of its own, in units of so many rows, that follows from its first
 * row alone. The slot of row `rows` in group `groups` is the number of units in all. */
#define FP8K_GROUP_SLOT(first_row, group, unit) ((first_row) / (unit) + (group))
#define FP8K_DATA_UNIT 16
#define FP8K_SCALE_UNIT 128

#define FP8K_GROUP_ZEROS(groups, lines) (8 * (groups) + (lines))

/* Quantizes groups of rows, such as each expert's tokens or weight, each as fp8k_quantize_operand
 * would on its own. An empty group gets only its column sums. On a GPU it is at most three
 * launches, and needs FP8K_GROUP_ZEROS, whose lines are rows + groups * cols with FP8K_PER_ROW. */
typedef struct {
  const void* x; /* rows x cols */
  fp8k_dtype dtype;
  int64_t rows;
  int64_t cols;
  int64_t groups;
  /* Each group's first row, and the end of the last, ascending from 0 to at most `rows`. */
  const int64_t* bounds;
  /* If not 0, group g is that many rows from g times as many on, or empty if its bounds say so. */
  int64_t group_rows;

  fp8k_format format;
  fp8k_scaling scaling;
  int32_t margin;
  int32_t power_of_two;
  int32_t is_padded; /* each group's results, to a multiple of FP8K_DATA_UNIT rows */
  int32_t for_tensor_cores;
  /* A group's data starts at its slot of FP8K_DATA_UNIT rows, and its scales at its slot of
   * FP8K_SCALE_UNIT rows. That has room for the scales of a matrix of so many rows, or more. */
  fp8k_quantized along[2];
  int64_t scales_per_slot[2];

  /* The rest may be NULL. These are the first group's, and the next one's are a stride on. */
  const float* delayed_scale;
  float* pending;
  int64_t history_stride;
  float* stats;
  int64_t stats_stride;
  void* column_sums; /* groups x cols */
  fp8k_dtype sums_dtype;
  float* partial_sums; /* room for them on a GPU: `cols` for each slot of FP8K_SCALE_UNIT rows */
} fp8k_quantize_groups_args;

/* Finds the gradients of a norm. On a GPU it needs FP8K_ZEROS(0, cols). */
typedef struct {
  fp8k_norm norm; /* its x, bias and eps are not read */
  int64_t rows;
  int64_t cols;
  const void* grad;
  fp8k_dtype grad_dtype;
  void* grad_x; /* each of the three may be NULL, and has the type of what it is the gradient of */
  void* grad_weight;
  void* grad_bias;
  float* partial_sums; /* room on a GPU: 2 x ceil(rows / 128) x cols */
} fp8k_norm_backward_args;

/* Multiplies a gradient by an activation's derivatives. */
typedef struct {
  const void* grad; /* rows x cols */
  fp8k_dtype dtype;
  int64_t rows;
  int64_t cols;
  const uint8_t* derivatives;
  const float* scale_inv;
  void* grad_inputs[2]; /* the second is NULL if the activation had one input */
  int64_t stride;       /* from row to row of each */
} fp8k_activation_backward_args;

/* The elements of a parameter that share the scales of their moments. */
#define FP8K_ADAMW_BLOCK 128

/* A parameter and its state, which starts as zeros. The state has whole blocks, and its `moments`
 * are aligned to 16 bytes. For each block they hold the first moments, which are E4M3 times
 * 2^(scales[0] - 127), and then the second ones, whose bytes stand for the float32 bits
 * (scales[1] << 23) + (byte << 20). */
typedef struct {
  void* param;
  const void* grad;
  int64_t count;
  uint8_t* moments; /* blocks x 2 x FP8K_ADAMW_BLOCK */
  uint8_t* scales;  /* blocks x 2 */
  int64_t* step;    /* the steps taken so far */
} fp8k_adamw_tensor;

/* Takes a step of AdamW. The moments and 16-bit parameters are rounded up or down by a dither that
 * depends only on the step and the element's index. */
typedef struct {
  const fp8k_adamw_tensor* tensors; /* in host memory */
  int64_t count;
  fp8k_dtype dtype; /* of the parameters and gradients */
  int32_t maximize;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  const float* given_lr;   /* NULL, or what replaces `lr` */
  const float* grad_scale; /* NULL, or what the gradients are divided by */
} fp8k_adamw_args;

/* The ops, which run on every path. OP(name) declares the function
 *
 *     fp8k_error fp8k_name(const fp8k_context* context, const fp8k_name_args* args);
 *
 * and its struct above says what it does. cpu/name.cpp and cuda/name.cu implement it. */
#define FP8K_OPS(OP)      \
  OP(amax)                \
  OP(quantize)            \
  OP(quantize_operand)    \
  OP(quantize_groups)     \
  OP(norm_backward)       \
  OP(activation_backward) \
  OP(dequantize)          \
  OP(transpose)           \
  OP(rescale)             \
  OP(observe)             \
  OP(update_histories)    \
  OP(checksum)            \
  OP(adamw)               \
  OP(linear)

#define FP8K_DECLARE_OP(name) \
  FP8K_API fp8k_error fp8k_##name(const fp8k_context* context, const fp8k_##name##_args* args);
FP8K_OPS(FP8K_DECLARE_OP)

FP8K_API int32_t fp8k_abi_version(void);

/* Returns NULL if `path` can run here, else the reason. `device` matters for the CUDA paths only.
 */
FP8K_API fp8k_error fp8k_check_path(fp8k_path path, int32_t device);

/* Gives a number for the CUDA graph that work on the context's stream goes into, or 0 for none. */
FP8K_API fp8k_error fp8k_capture_id(const fp8k_context* context, uint64_t* id);

/* On tensor cores, fp8k_linear reads the weight once for this many tokens. */
#define FP8K_TENSOR_CORE_TOKENS 64

/* Tells whether fp8k_linear runs on tensor cores for the sizes and the block in `args`. */
FP8K_API fp8k_error fp8k_linear_uses_tensor_cores(const fp8k_context* context,
                                                  const fp8k_linear_args* args, int32_t* uses);

typedef struct {
  const uint8_t* data; /* rows x k */
  fp8k_format format;
  int64_t rows;
  const float* scale_inv; /* with one scale, NULL means 1 */
  fp8k_scaling scaling;
} fp8k_operand;

/* out = a * transpose(b) + bias. Sizes are multiples of 16, and addresses of 256. */
typedef struct {
  fp8k_operand a;
  fp8k_operand b;
  int64_t k;
  const void* bias; /* NULL, or b.rows numbers of `dtype`, which must then have 16 bits */
  void* out;
  fp8k_dtype dtype;
  int32_t fast_accumulation;
  void* workspace;
  int64_t workspace_bytes;
} fp8k_matmul_args;

/* Makes fp8k_matmul use the cuBLASLt at `path`, and gives its version, such as 120901. The first
 * call that succeeds decides. One that is too old for FP8 is refused. */
FP8K_API fp8k_error fp8k_load_cublaslt(const char* path, int64_t* version);

/* Runs the GEMM on FP8 tensor cores. `*supported` becomes 0, and nothing is done, if cuBLASLt has
 * no kernel for these arguments. Each thread asks it once for a shape, and keeps the answer. */
FP8K_API fp8k_error fp8k_matmul(const fp8k_context* context, const fp8k_matmul_args* args,
                                int32_t* supported);

#ifdef __cplusplus
}
#endif

#endif

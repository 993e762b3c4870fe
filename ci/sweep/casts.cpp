// Runs the CPU kernels on many inputs, and prints a line for each case, which must be the same on
// every path and processor. The argument names the path; without one it takes the fastest.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "fp8kernels.h"

namespace {

using Shape = fp8k_block;

constexpr fp8k_dtype kDtypes[] = {FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16};
constexpr fp8k_format kFormats[] = {FP8K_E4M3, FP8K_E5M2};
// The first holds every 16-bit pattern. The rest end inside, at or just after a vector or a tile.
constexpr Shape kShapes[] = {{256, 256}, {1, 1},   {3, 7},    {15, 17}, {16, 16},
                             {17, 33},   {65, 63}, {67, 131}, {2, 577}, {259, 18}};

fp8k_context context{};

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

void check(fp8k_error error) {
  if (error) fail(error);
}

std::string name(const char* what, int64_t number) {
  return std::string(", ") + what + " " + std::to_string(number);
}

std::string name(const char* what, Shape shape) {
  return name(what, shape.rows) + " x " + std::to_string(shape.cols);
}

// A floating-point type, decoded here without the library's help.
struct Type {
  int exponent_bits, mantissa_bits;

  int bytes() const { return (1 + exponent_bits + mantissa_bits) / 8; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }
  uint32_t infinity() const { return sign() - (1u << mantissa_bits); }
  bool is_nan(uint32_t bits) const { return (bits & ~sign()) > infinity(); }

  double finite_value(uint32_t bits) const {
    const int exponent = (bits & ~sign()) >> mantissa_bits;
    const uint32_t one = 1u << mantissa_bits, steps = bits % one + (exponent ? one : 0);
    const double magnitude = std::ldexp(steps, std::max(exponent, 1) - bias() - mantissa_bits);
    return bits & sign() ? -magnitude : magnitude;
  }
};
constexpr Type kTypes[] = {{8, 23}, {5, 10}, {8, 7}};  // by fp8k_dtype
constexpr Type kFloat32 = kTypes[FP8K_FLOAT32], kE4M3 = {4, 3};

// Elements of a type. Some spare ones follow, so that a store past the end changes the digest.
class Array {
 public:
  Array(Type type, int64_t count) : type(type), count(count), bytes_(all() * type.bytes(), 0x25) {}

  template <class Bits>
  Array(Type type, int64_t count, Bits bits_at) : Array(type, count) {
    for (int64_t i = 0; i < count; ++i) set(i, bits_at(uint32_t(i)));
  }

  template <class T = void>
  T* data() {
    return reinterpret_cast<T*>(bytes_.data());
  }

  void set(int64_t i, uint32_t bits) {
    std::memcpy(&bytes_[i * type.bytes()], &bits, type.bytes());
  }

  uint32_t bits(int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes_[i * type.bytes()], type.bytes());
    return bits;
  }

  double value(int64_t i) const { return type.finite_value(bits(i)); }
  int64_t all() const { return count + 64; }

  const Type type;
  const int64_t count;

 private:
  std::vector<uint8_t> bytes_;
};

class Digest {  // FNV-1a
 public:
  // Processors differ in the sign and payload of a NaN that they make, though not in FP8.
  void add(const Array& array) {
    for (int64_t i = 0; i < array.all(); ++i) {
      const uint32_t bits = array.bits(i);
      const bool is_nan = array.type.bytes() > 1 && array.type.is_nan(bits);
      value_ = (value_ ^ (is_nan ? ~0u : bits)) * 0x100000001b3;
    }
  }

  void print(const std::string& title) const {
    std::printf("%s: %016llx\n", title.c_str(), static_cast<unsigned long long>(value_));
  }

 private:
  uint64_t value_ = 0xcbf29ce484222325;
};

// The factor is odd, so 2^n numbers in a row give every pattern of the lowest n bits.
uint32_t scattered(uint32_t i) { return i * 2654435761u; }

// A NaN sends a cast to the portable path, so the SIMD kernels saturate only on kNoNan.
enum Values { kAny, kNoNan, kBelowTwo };

Array input(Type type, int64_t count, Values values) {
  return Array(type, count, [=](uint32_t i) {
    const uint32_t bits = scattered(i + 1) & (2 * type.sign() - 1);
    if (values == kBelowTwo) return bits & ~(type.sign() >> 1);
    return values == kNoNan && type.is_nan(bits) ? (bits & type.sign()) | type.infinity() : bits;
  });
}

// Magnitudes from 1/8 to 2, of either sign.
Array near_one(Type type, int64_t count, uint32_t seed) {
  return Array(type, count, [=](uint32_t i) {
    const uint32_t random = scattered(i + seed) >> 6, one = 1u << type.mantissa_bits;
    const uint32_t magnitude = (type.bias() - (random >> 23) % 4) * one + random % one;
    return random >> 25 ? magnitude | type.sign() : magnitude;
  });
}

int64_t blocks_in(int64_t size, int64_t block) { return block ? (size + block - 1) / block : 1; }

int64_t blocks_in(Shape shape, Shape block) {
  return blocks_in(shape.rows, block.rows) * blocks_in(shape.cols, block.cols);
}

std::vector<Shape> blocks_for(Shape shape) {
  return {{0, 0}, {1, shape.cols}, {shape.rows, 1}, {1, 128}, {128, 128}, {2, 24}};
}

void quantize_and_back(const std::string& title, fp8k_quantize_args args) {
  const int64_t count = args.rows * args.cols;
  const int64_t blocks = blocks_in({args.rows, args.cols}, args.block);
  Array data(kE4M3, count), transposed(kE4M3, count), decoded(kTypes[args.dtype], count);
  Array scale(kFloat32, blocks), scale_inv(kFloat32, blocks), amax(kFloat32, blocks);
  args.data = data.data<uint8_t>(), args.scale = scale.data<float>();
  args.scale_inv = scale_inv.data<float>(), args.amax = amax.data<float>();
  Digest digest;
  check(fp8k_quantize(&context, &args));
  digest.add(data);
  args.data_t = transposed.data<uint8_t>();  // which casts tile by tile
  check(fp8k_quantize(&context, &args));

  const fp8k_dequantize_args back = {args.data,      args.format,    args.rows,  args.cols,
                                     args.scale_inv, decoded.data(), args.dtype, args.block};
  check(fp8k_dequantize(&context, &back));
  for (const Array* out : {&data, &transposed, &scale, &scale_inv, &amax, &decoded}) {
    digest.add(*out);
  }
  digest.print(title);
}

void quantize(const std::string& title, Shape shape, fp8k_dtype dtype, fp8k_format format) {
  static const float scales[] = {1.0f, 3.7f, 0x1p-9f, 0x1p127f};
  for (Values values : {kAny, kNoNan, kBelowTwo}) {
    Array x = input(kTypes[dtype], shape.rows * shape.cols, values);
    fp8k_quantize_args args{};
    args.x = x.data(), args.dtype = dtype, args.format = format;
    args.rows = shape.rows, args.cols = shape.cols;
    const std::string start = "quantize" + title + name("values", values);
    for (const float& scale : scales) {
      args.given_scale = &scale;
      quantize_and_back(start + name("scale", &scale - scales), args);
    }
    args.given_scale = nullptr;
    for (Shape block : blocks_for(shape)) {
      args.block = block;
      for (args.power_of_two = 0; args.power_of_two < 2; ++args.power_of_two) {
        quantize_and_back(start + name("block", block) + name("power", args.power_of_two), args);
      }
    }
  }
}

// Decodes every byte with scales that are exact, make ties in 16 bits, underflow and overflow.
void dequantize(const std::string& title, Shape shape, fp8k_dtype dtype, fp8k_format format) {
  static const float scales[] = {1.0f,  0x1p-7f,   0.27f,     0x1.01p0f, 0x1.002p0f,
                                 -3.7f, 0x1p-120f, 0x1p-140f, 0x1p119f,  0x1p121f,
                                 0.0f,  INFINITY,  NAN};
  const int64_t count = shape.rows * shape.cols, kinds = std::size(scales);
  Array data = input(kE4M3, count, kAny);
  for (Shape block : blocks_for(shape)) {
    Digest digest;
    for (int64_t first = 0; first < kinds; ++first) {
      std::vector<float> scale_inv(blocks_in(shape, block));
      for (size_t i = 0; i < scale_inv.size(); ++i) scale_inv[i] = scales[(first + i) % kinds];
      Array out(kTypes[dtype], count);
      const fp8k_dequantize_args args = {data.data<uint8_t>(), format,     shape.rows, shape.cols,
                                         scale_inv.data(),     out.data(), dtype,      block};
      check(fp8k_dequantize(&context, &args));
      digest.add(out);
    }
    digest.print("dequantize" + title + name("block", block));
  }
}

void transpose(Shape shape) {
  const int64_t count = shape.rows * shape.cols;
  Array data(kE4M3, count, [](uint32_t i) { return scattered(i) >> 24; }), out(kE4M3, count);
  const fp8k_transpose_args args = {data.data<uint8_t>(), shape.rows, shape.cols,
                                    out.data<uint8_t>()};
  check(fp8k_transpose(&context, &args));
  Digest digest;
  digest.add(out);
  digest.print("transpose" + name("shape", shape));
}

// Puts the largest element in each place in turn, so that no lane can be left out.
void amax(fp8k_dtype dtype) {
  const Type type = kTypes[dtype];
  constexpr int64_t kCount = 300;
  Array found(kFloat32, kCount);
  for (int64_t place = 0; place < kCount; ++place) {
    Array x = input(type, kCount, kBelowTwo);
    x.set(place, (type.infinity() - place) | (place % 3 ? type.sign() : 0));
    const fp8k_amax_args args = {x.data(), dtype, kCount, found.data<float>() + place};
    check(fp8k_amax(&context, &args));
  }
  Digest digest;
  digest.add(found);
  digest.print("amax" + name("dtype", dtype));
}

void rescale(Shape shape, fp8k_dtype dtype, fp8k_dtype out_dtype) {
  const int64_t count = shape.rows * shape.cols;
  Array x = input(kTypes[dtype], count, kAny), bias = near_one(kFloat32, shape.cols, 1);
  Array rows = near_one(kFloat32, shape.rows, 2), cols = near_one(kFloat32, shape.cols, 3);
  Digest digest;
  for (int choices = 0; choices < 8; ++choices) {
    Array out(kTypes[out_dtype], count);
    fp8k_rescale_args args{};
    args.x = x.data(), args.dtype = dtype, args.rows = shape.rows, args.cols = shape.cols;
    args.row_scale = rows.data<float>(), args.scale_each_row = choices & 1;
    args.col_scale = cols.data<float>(), args.scale_each_col = choices & 2;
    args.bias = choices & 4 ? bias.data<float>() : nullptr;
    args.out = out.data(), args.out_dtype = out_dtype;
    check(fp8k_rescale(&context, &args));
    digest.add(out);
  }
  digest.print("rescale" + name("shape", shape) + name("dtype", dtype) + name("to", out_dtype));
}

// Runs a norm or activation with the casts of its result, and returns that result.
Array produce(Digest& digest, fp8k_quantize_operand_args args, Shape shape, fp8k_dtype dtype) {
  const int64_t count = shape.rows * shape.cols;
  Array out(kTypes[dtype], count), sums(kFloat32, shape.cols);
  args.x = out.data(), args.dtype = dtype, args.cols = shape.cols;
  args.rows = args.padded_rows = shape.rows, args.scaling = FP8K_PER_1X128;
  Array data[] = {{kE4M3, count}, {kE4M3, count}},
        scales[] = {{kFloat32, count}, {kFloat32, count}};
  for (int axis : {0, 1})
    args.along[axis] = {data[axis].data<uint8_t>(), scales[axis].data<float>()};
  args.column_sums = sums.data(), args.sums_dtype = FP8K_FLOAT32;
  check(fp8k_quantize_operand(&context, &args));
  for (const Array* array : {&out, &sums, data, data + 1, scales, scales + 1}) digest.add(*array);
  return out;
}

void groups(int64_t cols, fp8k_dtype dtype, int scaling) {
  const int64_t bounds[] = {0, 3, 3, 140}, count = 3, rows = 140, per_slot = 128 * cols;
  const int64_t bytes = FP8K_GROUP_SLOT(rows, count, FP8K_DATA_UNIT) * FP8K_DATA_UNIT * cols;
  const int64_t numbers = FP8K_GROUP_SLOT(rows, count, FP8K_SCALE_UNIT) * per_slot;
  Array x = input(kTypes[dtype], rows * cols, kBelowTwo), sums(kFloat32, count * cols);
  Array data[] = {{kE4M3, bytes}, {kE4M3, bytes}},
        scales[] = {{kFloat32, numbers}, {kFloat32, numbers}};
  fp8k_quantize_groups_args args{};
  args.x = x.data(), args.dtype = dtype, args.rows = rows, args.cols = cols;
  args.groups = count, args.bounds = bounds, args.scaling = fp8k_scaling(scaling);
  for (int axis : {0, 1}) {
    args.along[axis] = {data[axis].data<uint8_t>(), scales[axis].data<float>()};
    args.scales_per_slot[axis] = per_slot;
  }
  args.column_sums = sums.data(), args.sums_dtype = FP8K_FLOAT32;
  check(fp8k_quantize_groups(&context, &args));
  Digest digest;
  for (const Array* array : {&sums, data, data + 1, scales, scales + 1}) digest.add(*array);
  digest.print("groups" + name("dtype", dtype) + name("scaling", scaling));
}

void norm(Shape shape, fp8k_dtype dtype, bool centered) {
  const Type type = kTypes[dtype];
  const int64_t count = shape.rows * shape.cols;
  Array x = input(type, count, kBelowTwo), weight = near_one(type, shape.cols, 1);
  Array moments(kFloat32, 2 * shape.rows), normalized(kE4M3, count);
  const fp8k_norm norm = {
      x.data(), dtype, weight.data(), weight.data(),         dtype,
      1,        1e-5f, centered,      moments.data<float>(), normalized.data<uint8_t>()};
  fp8k_quantize_operand_args args{};
  args.norm = &norm;
  Digest digest;
  Array out = produce(digest, args, shape, dtype);
  Array grad_x(type, count), grad_weight(type, shape.cols), grad_bias(type, shape.cols);
  const fp8k_norm_backward_args backward = {
      norm,          shape.rows,         shape.cols,       out.data(), dtype,
      grad_x.data(), grad_weight.data(), grad_bias.data(), nullptr};
  check(fp8k_norm_backward(&context, &backward));
  for (const Array* array : {&normalized, &grad_x, &grad_weight, &grad_bias}) digest.add(*array);
  digest.print("norm" + name("shape", shape) + name("dtype", dtype) + name("centered", centered));
}

void activation(Shape shape, fp8k_dtype dtype, int function) {
  const Type type = kTypes[dtype];
  const int64_t count = shape.rows * shape.cols;
  Array x = input(type, count, function % 2 ? kAny : kBelowTwo), up = near_one(type, count, 1);
  Array derivatives(kE4M3, 2 * count), scales(kFloat32, 2 * count);
  const fp8k_activation activation = {fp8k_function(function),
                                      {x.data(), up.data()},
                                      shape.cols,
                                      derivatives.data<uint8_t>(),
                                      scales.data<float>()};
  fp8k_quantize_operand_args args{};
  args.activation = &activation;
  Digest digest;
  produce(digest, args, shape, dtype);
  Array grads[] = {{type, count}, {type, count}};
  const fp8k_activation_backward_args backward = {up.data(),
                                                  dtype,
                                                  shape.rows,
                                                  shape.cols,
                                                  activation.derivatives,
                                                  activation.scale_inv,
                                                  {grads[0].data(), grads[1].data()},
                                                  shape.cols};
  check(fp8k_activation_backward(&context, &backward));
  for (const Array* array : {&derivatives, &scales, grads, grads + 1}) digest.add(*array);
  digest.print("activation" + name("shape", shape) + name("dtype", dtype) +
               name("function", function));
}

// Paths sum in different orders, so each is held against a sum in double. In any order, a term is
// rounded in at most k additions, with the bias, and 2 multiplications. n roundings by u = 2^-24
// change it by at most nu / (1 - nu) of itself. Then the output is rounded to its type.
void linear(Shape weight, Shape block, int64_t tokens, fp8k_dtype dtype, bool with_nan) {
  const std::string title = "linear" + name("weight", weight) + name("block", block) +
                            name("tokens", tokens) + name("dtype", dtype) + name("NaN", with_nan);
  const Type type = kTypes[dtype];
  const int64_t rows = weight.rows, k = weight.cols, nan_row = with_nan ? rows / 2 : -1;
  Array data(kE4M3, rows * k, [](uint32_t i) {
    const uint32_t byte = scattered(i) >> 24;
    return byte % 128 == 127 ? byte - 1 : byte;
  });
  if (with_nan) data.set(nan_row * k + k / 3, tokens % 2 ? 0x7f : 0xff);
  Array x = near_one(type, tokens * k, 1), bias = near_one(type, rows, 2), out(type, tokens * rows);
  Array scales = near_one(kFloat32, blocks_in(weight, block), 3);
  const fp8k_linear_args args = {
      x.data(), dtype,       tokens,    k, rows, data.data<uint8_t>(), scales.data<float>(),
      block,    bias.data(), out.data()};
  check(fp8k_linear(&context, &args));

  const double nu = (k + 2) * 0x1p-24, out_rounding = std::ldexp(1, -type.mantissa_bits - 1);
  for (int64_t at = 0; at < out.count; ++at) {
    const int64_t token = at / rows, row = at % rows;
    double sum = bias.value(row), magnitudes = std::abs(sum);
    for (int64_t i = 0; i < k; ++i) {
      const int64_t scale =
          block.rows ? row / block.rows * blocks_in(k, block.cols) + i / block.cols : 0;
      const double term = data.value(row * k + i) * scales.value(scale) * x.value(token * k + i);
      sum += term, magnitudes += std::abs(term);
    }
    const double in_float32 = nu / (1 - nu) * magnitudes, underflow = type.finite_value(1) / 2;
    const double bound = in_float32 + (std::abs(sum) + in_float32) * out_rounding + underflow;
    const bool is_nan = type.is_nan(out.bits(at));
    if (row == nan_row ? !is_nan : is_nan || std::abs(out.value(at) - sum) > bound) {
      fail(title + ": output " + std::to_string(at) + " is beyond the bound");
    }
  }
  std::printf("%s: within the bound\n", title.c_str());
}

// Takes steps with gradients that are ordinary, tiny, of any bits, and zero.
void adamw(fp8k_dtype dtype, const char* mode) {
  constexpr int64_t kCount = 1100, kBlocks = (kCount + FP8K_ADAMW_BLOCK - 1) / FP8K_ADAMW_BLOCK;
  const Type type = kTypes[dtype];
  const auto zero = [](uint32_t) { return 0u; };
  Array param = input(type, kCount, kBelowTwo);
  Array moments(kE4M3, 2 * kBlocks * FP8K_ADAMW_BLOCK, zero), scales(kE4M3, 2 * kBlocks, zero);
  Array grads[] = {input(type, kCount, kBelowTwo), near_one(type, kCount, 1),
                   Array(type, kCount, zero), near_one(type, kCount, 2), input(type, kCount, kAny)};
  int64_t step = 0;
  Digest digest;
  for (Array& grad : grads) {
    const fp8k_adamw_tensor tensor = {
        param.data(), grad.data(), kCount, moments.data<uint8_t>(), scales.data<uint8_t>(), &step};
    const fp8k_adamw_args args = {&tensor, 1,    dtype, 0,       0.01,   0.9,
                                  0.99,    1e-8, 0.1,   nullptr, nullptr};
    check(fp8k_adamw(&context, &args));
    for (const Array* out : {&param, &moments, &scales}) digest.add(*out);
  }
  digest.print(std::string("adamw") + mode + name("dtype", dtype));
}

// Tells SIMD kernels from the portable ones, whose bytes are otherwise the same: only they fuse
// the GEMM's multiply-adds. Here -1.5 * 1 + 1.5 * (1 + 2^-23) is 1.5 * 2^-23 if they do, and 2^-22
// if the second product is rounded. Elements 0 and 64 share a sum at every vector width.
bool runs_other_kernels() {
  constexpr int64_t k = 128;
  uint8_t data[k] = {};
  float x[k] = {}, scale = 1, out = 0;
  data[0] = 0xbc, data[64] = 0x3c, x[0] = 1, x[64] = 1 + 0x1p-23f;
  const fp8k_linear_args args = {x, FP8K_FLOAT32, 1, k, 1, data, &scale, {}, nullptr, &out};
  check(fp8k_linear(&context, &args));
  return out == (context.path == FP8K_CPU_PORTABLE ? 0x1.8p-23f : 0x1p-22f);
}

void choose_path(const char* wanted) {
  const std::map<fp8k_path, std::string> names = {{FP8K_CPU_PORTABLE, "portable"},
                                                  {FP8K_CPU_AVX2, "avx2"},
                                                  {FP8K_CPU_AVX512, "avx512"},
                                                  {FP8K_CPU_NEON, "neon"}};
  for (const auto& [path, path_name] : names) {
    if (!fp8k_check_path(path, 0) && (!wanted || path_name == wanted)) context.path = path;
  }
  const std::string& chosen = names.at(context.path);
  if (wanted && chosen != wanted) fail(std::string("the path ") + wanted + " cannot run here");
  if (runs_other_kernels()) fail("the path " + chosen + " runs the kernels of another");
}

// Sets the modes that no result may depend on.
void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // FTZ and DAZ
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24 | 1 << 19);  // FZ and FZ16
#endif
}

void casts(Shape shape, const char* mode) {
  for (fp8k_dtype dtype : kDtypes) {
    for (fp8k_format format : kFormats) {
      const std::string title =
          mode + name("shape", shape) + name("dtype", dtype) + name("format", format);
      quantize(title, shape, dtype, format);
      dequantize(title, shape, dtype, format);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  choose_path(argc > 1 ? argv[1] : nullptr);
  for (Shape shape : kShapes) {
    casts(shape, "");
    transpose(shape);
    for (fp8k_dtype dtype : kDtypes) {
      for (fp8k_dtype out_dtype : kDtypes) rescale(shape, dtype, out_dtype);
    }
  }
  for (fp8k_dtype dtype : kDtypes) {
    amax(dtype);
    adamw(dtype, "");
    for (int scaling = 0; scaling <= FP8K_PER_128X128; ++scaling) groups(131, dtype, scaling);
    for (Shape shape : {Shape{3, 7}, {67, 131}, {2, 1280}}) {
      for (bool centered : {false, true}) norm(shape, dtype, centered);
      for (int function = 0; function <= FP8K_RELU_SQUARED; ++function)
        activation(shape, dtype, function);
    }
    for (Shape weight : {Shape{1, 5}, {4, 16}, {7, 83}, {9, 256}}) {
      for (Shape block : {Shape{0, 0}, {1, weight.cols}, {2, 24}, {4, 128}}) {
        for (int64_t tokens : {1, 2, 3, 4, 7}) {
          for (bool with_nan : {false, true}) linear(weight, block, tokens, dtype, with_nan);
        }
      }
    }
  }
  flush_subnormals();
  casts({67, 131}, " when flushing");
  adamw(FP8K_FLOAT32, " when flushing");
}

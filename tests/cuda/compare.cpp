// Holds the emulated CUDA kernels against the portable CPU kernels, byte for byte.
//
// Usage: compare integer|hardware forward|reverse [FILE:LINE of a barrier to leave out]
#include <fp8kernels.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "cuda_runtime.h"

namespace {

using Bytes = std::vector<uint8_t>;

Stream stream;
fp8k_context cpu = {FP8K_CPU_PORTABLE, nullptr, 0, nullptr}, gpu;
int comparisons = 0;

void require(bool holds, const std::string& what) {
  if (holds) return;
  std::printf("wrong: %s\n", what.c_str());
  std::exit(1);
}

void check(fp8k_error error) { require(!error, error ? error : ""); }

// Starts `shift` bytes after an aligned address, and ends where AddressSanitizer watches.
class Buffer {
 public:
  Buffer(size_t size, size_t shift) : all_(size + shift, 0xa5), shift_(shift) {}
  Buffer(const Bytes& content, size_t shift) : Buffer(content.size(), shift) {
    std::copy(content.begin(), content.end(), data());
  }
  uint8_t* data() { return all_.data() + shift_; }
  void append_to(Bytes& out) const { out.insert(out.end(), all_.begin(), all_.end()); }

 private:
  Bytes all_;
  size_t shift_;
};

template <class Run>
void compare(const std::string& what, Run run) {
  const Bytes wanted = run(cpu);
  cudaSetDevice(1 - gpu.device);  // the kernels must select their own
  require(run(gpu) == wanted, what);
  ++comparisons;
}

size_t size_of(fp8k_dtype dtype) { return dtype == FP8K_FLOAT32 ? 4 : 2; }

template <class Bits>
Bytes elements(int64_t count, fp8k_dtype dtype, Bits bits_at) {
  Bytes bytes(count * size_of(dtype));
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = bits_at(i);
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

// Finite values of both signs. One element, a third of the way in, is larger than all others.
Bytes mixed(int64_t count, fp8k_dtype dtype) {
  return elements(count, dtype, [=](int64_t i) {
    const uint32_t noise = uint32_t(i * i + i) * 2654435761u;
    const uint32_t bits = i == count / 3 ? 0xc7000000 : (noise & 0x87ffffff) | 0x38000000;
    return dtype == FP8K_FLOAT32 ? bits : bits >> 16;
  });
}

enum Outputs { kCodes = 1, kTransposed = 2, kBoth = 3 };

struct Case {
  fp8k_dtype dtype;
  fp8k_format format;
  int64_t rows, cols;
  int shift;  // of every buffer, in elements

  std::string name() const {
    return " of dtype " + std::to_string(dtype) + ", format " + std::to_string(format) + ", " +
           std::to_string(rows) + " x " + std::to_string(cols) + ", shift " + std::to_string(shift);
  }
};

void compare_quantize(const Case& c, const Bytes& input, const float* scale, Outputs outputs) {
  compare("quantize" + c.name(), [&](const fp8k_context& context) {
    Buffer x(input, c.shift * size_of(c.dtype)), scalars(4 * sizeof(float), 0);
    Buffer codes(c.rows * c.cols, c.shift), codes_t(c.rows * c.cols, c.shift);
    float* out = reinterpret_cast<float*>(scalars.data());
    fp8k_quantize_args args = {x.data(), c.dtype, c.format, c.rows, c.cols, scale};
    args.margin = c.rows % 3;
    args.power_of_two = c.cols % 2;
    args.codes = outputs & kCodes ? codes.data() : nullptr;
    args.codes_t = outputs & kTransposed ? codes_t.data() : nullptr;
    args.scale = out, args.scale_inv = out + 1, args.amax = out + 2;
    check(fp8k_quantize(&context, &args));
    if (outputs == kCodes) check(fp8k_amax(&context, x.data(), c.dtype, c.rows * c.cols, out + 3));
    Bytes all;
    for (const Buffer* buffer : {&codes, &codes_t, &scalars}) buffer->append_to(all);
    return all;
  });
}

Bytes all_codes(int64_t count) {
  Bytes codes(count);
  for (int64_t i = 0; i < count; ++i) codes[i] = uint8_t(i + i / 256 * 37);
  return codes;
}

void compare_dequantize(const Case& c, float scale_inv) {
  compare("dequantize" + c.name(), [&](const fp8k_context& context) {
    const int64_t count = c.rows * c.cols, size = size_of(c.dtype);
    Buffer codes(all_codes(count), c.shift), out(count * size, c.shift * size);
    const fp8k_dequantize_args args = {codes.data(), c.format,   count,
                                       &scale_inv,   out.data(), c.dtype};
    check(fp8k_dequantize(&context, &args));
    const uint32_t infinity = size == 4 ? 0x7f800000 : c.dtype == FP8K_FLOAT16 ? 0x7c00 : 0x7f80;
    return elements(count, c.dtype, [&](int64_t i) {
      uint32_t bits = 0;
      std::memcpy(&bits, out.data() + i * size, size);
      return (bits & ~(1u << (8 * size - 1))) > infinity ? ~0u : bits;  // any NaN is one
    });
  });
}

void compare_transpose(const Case& c) {
  compare("transpose" + c.name(), [&](const fp8k_context& context) {
    Buffer codes(all_codes(c.rows * c.cols), c.shift), codes_t(c.rows * c.cols, c.shift);
    check(fp8k_transpose(&context, codes.data(), c.rows, c.cols, codes_t.data()));
    Bytes all;
    codes_t.append_to(all);
    return all;
  });
}

void compare_layouts(const Case& c) {
  const Bytes input = mixed(c.rows * c.cols, c.dtype);
  const float scale = 3.3f;
  compare_quantize(c, input, &scale, kCodes);
  compare_quantize(c, input, nullptr, kCodes);
  compare_quantize(c, input, &scale, kBoth);
  compare_quantize(c, input, nullptr, kTransposed);
  compare_dequantize(c, 0.3f);
  compare_transpose(c);
}

void compare_values(fp8k_dtype dtype, fp8k_format format) {
  // For float32 the patterns fill the upper half, which holds every tie, over three lower halves.
  const int64_t rows = dtype == FP8K_FLOAT32 ? 768 : 256;
  const Case c = {dtype, format, rows, 256, 0};
  const Bytes input = elements(rows * 256, dtype, [=](int64_t i) {
    return uint32_t(dtype == FP8K_FLOAT32 ? (i << 16) + i / 65536 - 1 : i);
  });
  for (const float scale : {1.0f, 0.3f, 0x1p120f, 0.0f}) compare_quantize(c, input, &scale, kCodes);
  compare_quantize(c, input, nullptr, kBoth);
  for (const float scale_inv : {1.0f, 77.7f, 0x1p-126f, 0x1p120f}) {
    compare_dequantize({dtype, format, 1, 256, 0}, scale_inv);
  }
}

}  // namespace

int main(int argc, char** argv) {
  require(argc >= 3, "usage");
  const bool hardware = std::string(argv[1]) == "hardware";
  emulator::reverse = std::string(argv[2]) == "reverse";
  emulator::dropped = argv[3];
  stream.device = hardware;
  gpu = {hardware ? FP8K_CUDA_HARDWARE : FP8K_CUDA_INTEGER, nullptr, stream.device, &stream};
  require(fp8k_check_path(FP8K_CUDA_HARDWARE, 0), "sm_80 accepts the hardware path");
  require(fp8k_check_path(gpu.path, 2), "a device that is not there is accepted");

  compare_layouts({FP8K_BFLOAT16, FP8K_E4M3, 528, 1040, 0});  // more pieces than blocks
  const int64_t shapes[][3] = {{0, 5, 0},   {1, 1, 0},     {17, 33, 0},   {1, 300, 1},
                               {300, 1, 0}, {131, 133, 0}, {128, 256, 0}, {128, 128, 1}};
  for (const fp8k_dtype dtype : {FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16}) {
    for (const fp8k_format format : {FP8K_E4M3, FP8K_E5M2}) {
      compare_values(dtype, format);
      for (const auto& s : shapes) compare_layouts({dtype, format, s[0], s[1], int(s[2])});
    }
  }
  std::printf("%d comparisons agree\n", comparisons);
}

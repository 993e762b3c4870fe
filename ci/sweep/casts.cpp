// Prints a digest of each of many casts. The sweep compares the lines between processors.
// With the argument "portable" it takes that path, and else the fastest that the CPU has.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fp8kernels.h"

namespace {

constexpr int64_t kRows = 256, kCols = 256, kCount = kRows * kCols;

struct Digest {  // FNV-1a
  uint64_t value = 0xcbf29ce484222325;

  void add(uint32_t word) { value = (value ^ word) * 0x100000001b3; }
  void add(const std::vector<uint8_t>& data) {
    for (uint8_t byte : data) add(uint32_t{byte});
  }
  // Processors differ in the sign and payload of a NaN that they make.
  void add(const std::vector<float>& numbers) {
    for (float number : numbers) {
      uint32_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      add(std::isnan(number) ? 0x7fc00000u : bits);
    }
  }
};

void check(fp8k_error error) {
  if (error) {
    std::fprintf(stderr, "%s\n", error);
    std::exit(1);
  }
}

// Every 16-bit pattern, or as many of float32. With `finite`, the exponent's top bit is cleared.
std::vector<uint32_t> input(fp8k_dtype dtype, bool finite) {
  std::vector<uint32_t> words(kCount);
  for (uint32_t i = 0; i < kCount; ++i) {
    if (dtype == FP8K_FLOAT32) {
      words[i] = (i * 2654435761u) & (finite ? 0xbfffffff : ~0u);
    } else {
      words[i / 2] |= ((i * 40503u) & (finite ? 0xbfff : 0xffff)) << (i % 2 * 16);
    }
  }
  return words;
}

uint64_t quantize_and_back(const fp8k_context& context, fp8k_quantize_args args) {
  std::vector<uint8_t> data(kCount), transposed(kCount);
  std::vector<float> scale(kCount), scale_inv(kCount), amax(kCount), decoded(kCount);
  args.rows = kRows, args.cols = kCols;
  args.data = data.data(), args.data_t = transposed.data();
  args.scale = scale.data(), args.scale_inv = scale_inv.data(), args.amax = amax.data();
  check(fp8k_quantize(&context, &args));

  fp8k_dequantize_args back{};
  back.data = data.data(), back.format = args.format, back.rows = kRows, back.cols = kCols;
  back.scale_inv = scale_inv.data(), back.block = args.block;
  back.out = decoded.data(), back.dtype = FP8K_FLOAT32;
  check(fp8k_dequantize(&context, &back));

  Digest digest;
  for (const auto* bytes : {&data, &transposed}) digest.add(*bytes);
  for (const auto* numbers : {&scale, &scale_inv, &amax, &decoded}) digest.add(*numbers);
  return digest.value;
}

}  // namespace

int main(int argc, char** argv) {
  fp8k_context context{};
  for (fp8k_path path : {FP8K_CPU_AVX2, FP8K_CPU_AVX512}) {
    bool portable = argc > 1 && !std::strcmp(argv[1], "portable");
    if (!portable && !fp8k_check_path(path, 0)) context.path = path;
  }
  const float scales[] = {1.0f, 3.7f, 0x1p-9f};
  const fp8k_block blocks[] = {{0, 0}, {1, kCols}, {kRows, 1}, {1, 128}, {128, 128}};
  for (fp8k_dtype dtype : {FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16}) {
    for (fp8k_format format : {FP8K_E4M3, FP8K_E5M2}) {
      for (bool finite : {false, true}) {
        const auto x = input(dtype, finite);
        fp8k_quantize_args args{};
        args.x = x.data(), args.dtype = dtype, args.format = format;
        auto print = [&](const char* kind, long number) {
          std::printf("dtype %d, format %d, finite %d, %s %ld: %016llx\n", dtype, format, finite,
                      kind, number,
                      static_cast<unsigned long long>(quantize_and_back(context, args)));
        };
        for (const float& scale : scales) {
          args.given_scale = &scale;
          print("scale", &scale - scales);
        }
        args.given_scale = nullptr;
        for (const fp8k_block& block : blocks) {
          args.block = block;
          for (args.power_of_two = 0; args.power_of_two < 2; ++args.power_of_two) {
            print(args.power_of_two ? "power of two, block" : "block", &block - blocks);
          }
        }
      }
    }
  }
}

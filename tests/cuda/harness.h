// Runs one piece of work on the portable CPU path and on the emulated GPU, and compares the bytes.
#pragma once

#include <fp8kernels.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "cuda_runtime.h"

using Bytes = std::vector<uint8_t>;

// In bare_runtime.cpp, work on a stream is refused while another device is current.
struct CUstream_st {
  int device;
};

inline CUstream_st stream;
inline fp8k_context cpu = {FP8K_CPU_PORTABLE, nullptr, 0, nullptr}, gpu;
inline std::vector<uint32_t> zeros(FP8K_ZEROS(6000, 1000));
inline std::set<std::string> compared;  // the first word of each comparison

inline void require(bool holds, const std::string& what) {
  if (holds) return;
  std::printf("wrong: %s\n", what.c_str());
  std::exit(1);
}

inline void check(fp8k_error error) { require(!error, error ? error : ""); }

// Starts `shift` bytes after an aligned address, and ends where AddressSanitizer watches.
class Buffer {
 public:
  Buffer(size_t size, size_t shift) : all_(size + shift, 0xa5), shift_(shift) {}
  Buffer(const Bytes& content, size_t shift) : Buffer(content.size(), shift) {
    std::copy(content.begin(), content.end(), data());
  }
  float* floats() { return reinterpret_cast<float*>(data()); }
  uint8_t* data() { return all_.data() + shift_; }

  static Bytes joined(std::initializer_list<const Buffer*> buffers) {
    Bytes out;
    for (const Buffer* buffer : buffers)
      out.insert(out.end(), buffer->all_.begin(), buffer->all_.end());
    return out;
  }

 private:
  Bytes all_;
  size_t shift_;
};

template <class Run>
void compare(const std::string& what, Run run) {
  const Bytes wanted = run(cpu);
  cudaSetDevice(!gpu.device);  // the kernels must select their own
  require(run(gpu) == wanted, what);
  require(zeros == std::vector<uint32_t>(zeros.size()), "the zeros after " + what);
  compared.insert(what.substr(0, what.find(' ')));
}

inline size_t size_of(fp8k_dtype dtype) { return dtype == FP8K_FLOAT32 ? 4 : 2; }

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
inline Bytes mixed(int64_t count, fp8k_dtype dtype) {
  return elements(count, dtype, [=](int64_t i) {
    const uint32_t noise = uint32_t(i * i + i) * 2654435761u;
    const uint32_t bits = i == count / 3 ? 0xc7000000 : (noise & 0x87ffffff) | 0x38000000;
    return dtype == FP8K_FLOAT32 ? bits : bits >> 16;
  });
}

// From -2 to 2, in halves.
inline Bytes halves(int64_t count, fp8k_dtype dtype) {
  const uint32_t sizes[3][5] = {{0, 0x3f000000, 0x3f800000, 0x3fc00000, 0x40000000},
                                {0, 0x3800, 0x3c00, 0x3e00, 0x4000},
                                {0, 0x3f00, 0x3f80, 0x3fc0, 0x4000}};
  const int kind = dtype == FP8K_FLOAT32 ? 0 : dtype == FP8K_FLOAT16 ? 1 : 2;
  return elements(count, dtype, [&](int64_t i) {
    const uint32_t noise = uint32_t(i * i + i + 1) * 2654435761u >> 8;
    return sizes[kind][noise % 5] | (noise / 5 % 2) << (8 * size_of(dtype) - 1);
  });
}

struct Case {
  fp8k_dtype dtype;
  fp8k_format format;
  int64_t rows, cols;
  int shift;  // of every buffer, in elements
  fp8k_block block = {};

  int64_t blocks() const {
    if (!block.rows) return 1;
    return (rows + block.rows - 1) / block.rows * ((cols + block.cols - 1) / block.cols);
  }

  std::string name() const {
    return " of dtype " + std::to_string(dtype) + ", format " + std::to_string(format) + ", " +
           std::to_string(rows) + " x " + std::to_string(cols) + ", shift " +
           std::to_string(shift) + ", block " + std::to_string(block.rows) + " x " +
           std::to_string(block.cols);
  }
};

void compare_adamw();
void compare_groups();
void compare_linear();
void compare_operands();
void compare_scaling();

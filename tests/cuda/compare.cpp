// Holds the emulated CUDA kernels against the portable CPU kernels, byte for byte.
//
// Usage: compare integer|hardware forward|reverse [FILE:LINE of a barrier to leave out]
#include "harness.h"

namespace {

enum Outputs { kData = 1, kTransposed = 2, kBoth = 3 };

// Also compares the statistics, and shows that a skipped call changes nothing.
void compare_quantize(const Case& c, const Bytes& input, const float* scale, Outputs outputs,
                      bool delayed = false) {
  compare("quantize" + c.name(), [&](fp8k_context context) {
    Buffer x(input, c.shift * size_of(c.dtype)), grids(3 * c.blocks() * sizeof(float), 0);
    Buffer data(c.rows * c.cols, c.shift), data_t(c.rows * c.cols, c.shift);
    Buffer scalars(Bytes((2 + FP8K_STATS_SIZE) * sizeof(float)), 0);
    fp8k_quantize_args args = {x.data(), c.dtype, c.format, c.rows, c.cols, scale};
    args.margin = c.rows % 3;
    args.power_of_two = c.cols % 2;
    args.data = outputs & kData ? data.data() : nullptr;
    args.data_t = outputs & kTransposed ? data_t.data() : nullptr;
    args.scale = grids.floats();
    args.scale_inv = args.scale + c.blocks();
    args.amax = args.scale_inv + c.blocks();
    args.block = c.block;
    args.delayed = delayed;
    const auto state = [&] { return Buffer::joined({&data, &data_t, &grids, &scalars}); };

    const Bytes untouched = state();
    uint32_t skip = 1;
    context.skip = &skip;
    if (c.rows == 17) check(fp8k_quantize(&context, &args));
    require(state() == untouched, "a skipped cast" + c.name());
    skip = 0;
    check(fp8k_quantize(&context, &args));
    float* out = scalars.floats();
    const fp8k_observe_args observed = {args, c.block.rows ? nullptr : out + 1, out + 2};
    check(fp8k_observe(&context, &observed));
    const fp8k_amax_args whole = {x.data(), c.dtype, c.rows * c.cols, out};
    if (outputs == kData) check(fp8k_amax(&context, &whole));
    return state();
  });
}

Bytes all_fp8_values(int64_t count) {
  Bytes data(count);
  for (int64_t i = 0; i < count; ++i) data[i] = uint8_t(i + i / 256 * 37);
  return data;
}

void compare_dequantize(const Case& c, float scale_inv) {
  compare("dequantize" + c.name(), [&](const fp8k_context& context) {
    const int64_t count = c.rows * c.cols, size = size_of(c.dtype);
    Buffer data(all_fp8_values(count), c.shift), out(count * size, c.shift * size);
    std::vector<float> scales(c.blocks());
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = scale_inv * float(1 + i % 7);
    const fp8k_dequantize_args args = {data.data(),   c.format,   c.rows,  c.cols,
                                       scales.data(), out.data(), c.dtype, c.block};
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
    Buffer data(all_fp8_values(c.rows * c.cols), c.shift), data_t(c.rows * c.cols, c.shift);
    const fp8k_transpose_args args = {data.data(), c.rows, c.cols, data_t.data()};
    check(fp8k_transpose(&context, &args));
    return Buffer::joined({&data_t});
  });
}

void compare_layouts(const Case& c) {
  const Bytes input = mixed(c.rows * c.cols, c.dtype);
  const float scale = 3.3f;
  compare_quantize(c, input, &scale, kData);
  compare_quantize(c, input, nullptr, kData);
  compare_quantize(c, input, &scale, kBoth);
  compare_quantize(c, input, nullptr, kTransposed);
  compare_dequantize(c, 0.3f);
  compare_transpose(c);
}

void compare_blocks(Case c) {
  const Bytes input = mixed(c.rows * c.cols, c.dtype);
  const fp8k_block blocks[] = {{1, c.cols}, {c.rows, 1}, {1, 128}, {128, 1},
                               {128, 128},  {3, 70},     {1, 3}};
  for (const fp8k_block& block : blocks) {
    c.block = block;
    compare_quantize(c, input, nullptr, c.shift ? kBoth : kData);
    compare_dequantize(c, 0.3f);
  }
  c.block = {2, 40};
  std::vector<float> scales(c.blocks());
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = float(i % 5);  // 0 is a bad one
  compare_quantize(c, input, scales.data(), kData);
}

void compare_values(fp8k_dtype dtype, fp8k_format format) {
  // For float32 the patterns fill the upper half, which holds every tie, over three lower halves.
  const int64_t rows = dtype == FP8K_FLOAT32 ? 768 : 256;
  const Case c = {dtype, format, rows, 256, 0};
  const Bytes input = elements(rows * 256, dtype, [=](int64_t i) {
    return uint32_t(dtype == FP8K_FLOAT32 ? (i << 16) + i / 65536 - 1 : i);
  });
  for (const float scale : {1.0f, 0.3f, 0x1p120f, 0.0f}) compare_quantize(c, input, &scale, kData);
  compare_quantize(c, input, nullptr, kBoth);
  for (const float scale : {0.0f, 2.0f}) {
    const Case small = {dtype, format, 17, 100, 0};
    compare_quantize(small, mixed(1700, dtype), &scale, kData, true);
    compare_quantize(c, input, &scale, scale ? kBoth : kData, true);  // with NaN and infinity
  }
  for (const fp8k_block block : {fp8k_block{1, 128}, {128, 128}}) {
    compare_quantize({dtype, format, rows, 256, 0, block}, input, nullptr, kData);
  }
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
  gpu.zeros = zeros.data();
  require(fp8k_check_path(FP8K_CUDA_HARDWARE, 0), "sm_80 accepts the hardware path");
  require(fp8k_check_path(gpu.path, 4), "a device that is not there is accepted");

  // What shows a missing barrier comes early, since the first difference ends the run.
  const std::string dropped = argv[3] ? argv[3] : "";
  const bool operands_first = dropped.rfind("/quantize_operand.cu:") != std::string::npos ||
                              dropped.rfind("/tile.cuh:") != std::string::npos;
  if (operands_first) compare_operands();
  const bool groups_first = dropped.rfind("/quantize_groups.cu:") != std::string::npos;
  if (groups_first) compare_groups();
  compare_layouts({FP8K_BFLOAT16, FP8K_E4M3, 528, 1040, 0});  // more pieces than blocks
  compare_linear();
  compare_scaling();
  compare_adamw();
  for (const fp8k_block block : {fp8k_block{2, 128}, {2, 70}, {1, 2200}}) {  // and more tiles
    const Case c = {
        FP8K_BFLOAT16, FP8K_E4M3, block.rows == 1 ? 270 : 40, block.rows == 1 ? 2200 : 600, 0,
        block};
    compare_quantize(c, mixed(c.rows * c.cols, c.dtype), nullptr, kData);
  }
  const int64_t shapes[][3] = {{0, 5, 0},   {1, 1, 0},     {17, 33, 0},   {1, 300, 1},
                               {300, 1, 0}, {131, 133, 0}, {128, 256, 0}, {128, 128, 1}};
  for (const fp8k_dtype dtype : {FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16}) {
    for (const fp8k_format format : {FP8K_E4M3, FP8K_E5M2}) {
      compare_values(dtype, format);
      compare_blocks({dtype, format, 17, 33, 1});
      if (format == FP8K_E4M3) compare_blocks({dtype, format, 140, 264, 0});
      for (const auto& s : shapes) compare_layouts({dtype, format, s[0], s[1], int(s[2])});
    }
  }
  if (!operands_first) compare_operands();
  if (!groups_first) compare_groups();
  for (const std::string& what : compared) std::puts(what.c_str());
}

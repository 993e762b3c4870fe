#include <memory>

#include "common/scalar.h"
#include "cpu/parallel.h"

fp8k_error fp8k::validate(const fp8k_linear_args& args) {
  if (fp8k_error error = check_sizes(args.rows, args.k, args.block)) return error;
  if (fp8k_error error = check_matrix(args.tokens, args.rows)) return error;
  return args.k == 0 ? "the weight has no columns" : nullptr;
}

fp8k_error fp8k::cpu::linear(const fp8k_context& context, const fp8k_linear_args& given) {
  const fp8k_linear_args args = with_explicit_block(given);
  constexpr size_t kCacheLine = 64;
  const int64_t count = args.tokens * args.k;
  size_t room = count * sizeof(float) + kCacheLine;
  const std::unique_ptr<char[]> memory(new (std::nothrow) char[room]);
  void* start = memory.get();
  if (!start) return "there is no memory for the input";
  float* x = static_cast<float*>(std::align(kCacheLine, count * sizeof(float), start, room));
  with_type(args.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(args.x);
    for (int64_t i = 0; i < count; ++i) x[i] = to_float(from[i]);
  });
  const Kernels& kernels = *kernels_for(context.path);
  for_each_item(context, ceil_div(args.rows, kBandRows), kBandRows * args.k,
                [&](int64_t band) { kernels.linear_rows(args, x, band * kBandRows); });
  return nullptr;
}

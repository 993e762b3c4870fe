#include "cpu/parallel.h"

fp8k_error fp8k::validate(const fp8k_amax_args& args) { return check_sizes(1, args.count); }

fp8k_error fp8k::cpu::amax(const fp8k_context& context, const fp8k_amax_args& args) {
  const Kernels& kernels = *kernels_for(context.path);
  const auto chunk = [&](int64_t at, int64_t size) {
    return kernels.amax(advance(args.x, args.dtype, at), args.dtype, size);
  };
  const uint32_t best = for_each_chunk(context, args.count, Direction::kForward, chunk);
  *args.amax = bit_cast<float>(canonical(best));
  return nullptr;
}

#include "cpu/parallel.h"

fp8k_error fp8k::validate(const fp8k_rescale_args& args) {
  return check_matrix(args.rows, args.cols);
}

fp8k_error fp8k::cpu::rescale(const fp8k_context& context, const fp8k_rescale_args& args) {
  const Kernels& kernels = *kernels_for(context.path);
  for_each_item(context, args.rows, args.cols,
                [&](int64_t row) { kernels.rescale_row(args, row); });
  return nullptr;
}

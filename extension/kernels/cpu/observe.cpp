#include "common/backend.h"
#include "common/stats.h"

fp8k_error fp8k::validate(const fp8k_observe_args& args) {
  if (args.pending && has_blocks(args.cast.block)) return "delayed scaling takes no blocks";
  return check_matrix(args.cast.rows, args.cast.cols, args.cast.block);
}

fp8k_error fp8k::cpu::observe(const fp8k_context&, const fp8k_observe_args& args) {
  const fp8k_quantize_args& cast = args.cast;
  if (args.pending && is_finite(*cast.amax)) *args.pending = larger(*args.pending, *cast.amax);
  if (args.survey) {
    with_types(cast.dtype, cast.format, [&](auto element, auto fp8) {
      write_survey(tally<decltype(element), decltype(fp8)>(cast, 0, 1), args.survey);
    });
  }
  return nullptr;
}

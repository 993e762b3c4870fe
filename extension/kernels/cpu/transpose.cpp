#include "cpu/tiles.h"

fp8k_error fp8k::validate(const fp8k_transpose_args& args) {
  return check_matrix(args.rows, args.cols);
}

fp8k_error fp8k::cpu::transpose(const fp8k_context& context, const fp8k_transpose_args& args) {
  const auto fill = [&](int64_t at, Tile tile) {
    tile.from = args.data + at;
    copy_rows(tile);
    return 0u;
  };
  for_each_tile(context, args.rows, args.cols, args.data_t, Direction::kForward, fill);
  return nullptr;
}

// Quantizes all groups of rows at once. The host need not know where they start.
//
// One kernel gathers the amaxes of tensors or whole lines in the context's zeros, one casts, and
// one stores what each group has in common and clears the zeros. No block waits for another.
#include "common/groups.h"
#include "cuda/scaling.cuh"
#include "cuda/tile.cuh"

namespace fp8k::cuda {
namespace {

// A group's zeros. After those of all groups come the amaxes of all rows, and of each's columns.
enum Zero {
  kAmax,
  kInvertedScale,
  kSeen,
  kSaturated,
  kFlushed,
  kPerGroup = FP8K_GROUP_ZEROS(1, 0)
};
static_assert(kTileSide == FP8K_SCALE_UNIT && 2 * kTileSide == kThreads);

struct GroupsArgs {
  fp8k_quantize_groups_args args;
  uint32_t width;   // of a piece, which is some tiles side by side
  uint32_t across;  // the pieces in a slot of kTileSide rows
  uint32_t pieces;
  uint32_t* zeros;

  __device__ __forceinline__ uint32_t* line_amaxes() const {
    return zeros + args.groups * kPerGroup;
  }
};

// Returns the last group that starts in or before `slot`.
__device__ __forceinline__ uint32_t group_at(const fp8k_quantize_groups_args& args, uint32_t slot) {
  uint32_t low = 0;
  for (uint32_t high = uint32_t(args.groups); high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    const bool is_after = scale_slot_of(args, middle) > slot;
    high = is_after ? middle : high;
    low = is_after ? low : middle;
  }
  return low;
}

struct Piece {
  uint32_t slot, group, top, left, right;  // `top` is a row of the group's matrix
  fp8k_quantize_operand_args matrix;
  uint32_t* zeros;

  __device__ __forceinline__ Piece(const GroupsArgs& all, uint32_t number)
      : slot(number / all.across),
        group(group_at(all.args, slot)),
        top(uint32_t(slot - scale_slot_of(all.args, group)) * kTileSide),
        left(number % all.across * all.width),
        right(smaller(left + all.width, uint32_t(all.args.cols))),
        matrix(matrix_of(all.args, group)),
        zeros(all.zeros + int64_t{group} * kPerGroup) {}

  __device__ __forceinline__ bool is_empty() const { return top >= matrix.rows; }
};

__device__ __forceinline__ float delayed_scale_of(const fp8k_quantize_operand_args& matrix) {
  return matrix.delayed_scale ? *matrix.delayed_scale : 0;
}

__device__ __forceinline__ Scales scales_of(const fp8k_quantize_operand_args& matrix,
                                            uint32_t amax) {
  return scales_from(bit_cast<float>(amax), matrix.format, matrix.margin, matrix.power_of_two);
}

__device__ __forceinline__ Scales common_scales(const fp8k_quantize_operand_args& matrix,
                                                const uint32_t* amax) {
  const float delayed = delayed_scale_of(matrix);
  return delayed != 0 ? given_scales(delayed) : scales_of(matrix, *amax);
}

// A thread's 8 x 8 elements as they are in memory. Those outside the matrix are zero.
template <class T>
struct Patch {
  static constexpr int kPackets = kRun / kPerPacket<T>;
  Packet<16> packets[kRun][kPackets] = {};

  __device__ __forceinline__ Patch(const fp8k_quantize_operand_args& matrix, uint32_t top,
                                   uint32_t col) {
    const int width = valid_in(matrix.cols, col), height = width ? valid_in(matrix.rows, top) : 0;
    const T* x = static_cast<const T*>(matrix.x);
    const bool is_whole = matrix.cols % kRun == 0 && is_aligned(x, 16);
    const auto read = [&](auto read_row) {
      if (height) x += top * matrix.cols + col;
#pragma unroll
      for (int r = 0; r < kRun; ++r, x += matrix.cols) {
        if (r < height) read_row(packets[r]);
      }
    };
    if (is_whole) {
      read([&](auto& row) {
#pragma unroll
        for (int i = 0; i < kPackets; ++i) row[i] = load<16, true>(x, i * kPerPacket<T>, kRun);
      });
    } else {
      read([&](auto& row) {
        const FloatRun run = load_ragged(x, matrix.dtype, width);
#pragma unroll
        for (int i = 0; i < kPackets; ++i) {
          row[i] = pack<T>([&](int c) { return run.x[i * kPerPacket<T> + c]; });
        }
      });
    }
  }

  __device__ __forceinline__ float at(int r, int c) const {
    return element<T>(packets[r][c / kPerPacket<T>], c % kPerPacket<T>);
  }

  // Returns row `i` for axis 1, and column `i` for axis 0.
  __device__ __forceinline__ FloatRun along(int axis, int i) const {
    FloatRun run;
#pragma unroll
    for (int j = 0; j < kRun; ++j) run.x[j] = axis ? at(i, j) : at(j, i);
    return run;
  }

  __device__ __forceinline__ uint32_t amax() const {
    Amax<T> best;
#pragma unroll
    for (int i = 0; i < kRun * kPackets; ++i) best.add(packets[i / kPackets][i % kPackets]);
    return best.reduce_lanes(1);
  }
};

// The row of a tile that each of the first threads looks after, or the column for the others.
struct Line {
  int axis;           // along which it runs
  uint32_t row, col;  // of its first element
  bool is_wanted;     // and within the results

  __device__ __forceinline__ Line(const Piece& piece, uint32_t left)
      : axis(threadIdx.x < kTileSide),
        row(piece.top + threadIdx.x * axis),
        col(left + (threadIdx.x - kTileSide) * !axis),
        is_wanted(row < piece.matrix.padded_rows && col < piece.matrix.cols &&
                  (axis ? piece.matrix.along[1].data : piece.matrix.along[0].data)) {}

  __device__ __forceinline__ bool has_values(const Piece& piece) const {
    return is_wanted && row < piece.matrix.rows;
  }

  __device__ __forceinline__ uint32_t* whole_amax(const GroupsArgs& all, const Piece& piece) const {
    const int64_t of_column = all.args.rows + piece.group * all.args.cols + col;
    return all.line_amaxes() + (axis ? first_row_of(all.args, piece.group) + row : of_column);
  }
};

// The amax that each patch has in each line. The padding spreads a warp's stores over the banks.
__device__ __forceinline__ auto& patch_amaxes() {
  alignas(16) __shared__ uint32_t amaxes[kPatches][kThreads + 4];
  return amaxes;
}

template <class T>
__device__ __forceinline__ void share_amaxes(const Patch<T>& patch) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    patch_amaxes()[patch_col() / kRun][patch_row() + i] = amax_of(patch.along(1, i));
    patch_amaxes()[patch_row() / kRun][kTileSide + patch_col() + i] = amax_of(patch.along(0, i));
  }
}

__device__ __forceinline__ uint32_t own_line_amax() {
  uint32_t best = 0;
#pragma unroll
  for (const auto& lines : patch_amaxes()) best = larger(best, lines[threadIdx.x]);
  return canonical(best);
}

// The whole warp must call the next two.

__device__ __forceinline__ uint32_t warp_max(uint32_t bits) {
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    bits = larger(bits, __shfl_xor_sync(0xffffffff, bits, lanes));
  }
  return bits;
}

__device__ __forceinline__ void raise_by_warp(uint32_t* word, uint32_t own) {
  const uint32_t bits = warp_max(own);
  if (threadIdx.x % 32 == 0 && bits) atomicMax(word, bits);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kTileBlocks)
    group_amaxes_kernel(Skip skip, GroupsArgs all) {
  if (skip) return;
  for (uint32_t number = blockIdx.x; number < all.pieces; number += gridDim.x) {
    const Piece piece(all, number);
    if (piece.is_empty() || delayed_scale_of(piece.matrix) != 0) continue;
    uint32_t best = 0;
    for (uint32_t left = piece.left; left < piece.right; left += kTileSide) {
      const Patch<T> patch(piece.matrix, piece.top + patch_row(), left + patch_col());
      if (all.args.scaling == FP8K_PER_TENSOR) {
        best = larger(best, patch.amax());
        continue;
      }
      share_amaxes(patch);
      __syncthreads();
      const Line line(piece, left);
      if (line.has_values(piece)) atomicMax(line.whole_amax(all, piece), own_line_amax());
      __syncthreads();
    }
    raise_by_warp(piece.zeros + kAmax, best);
  }
}

// Finds and stores the scales of a tile's lines, and returns them in the order of the threads.
template <class T>
__device__ __forceinline__ const float* scale_tile(const GroupsArgs& all, const Piece& piece,
                                                   const Patch<T>& patch, uint32_t left,
                                                   SampleStats& stats) {
  __shared__ uint32_t per_warp[kThreads / 32];
  alignas(16) __shared__ float scales[kThreads];
  const fp8k_quantize_operand_args& matrix = piece.matrix;
  const Line line(piece, left);
  uint32_t amax = 0;
  bool stores = line.is_wanted;
  if (matrix.scaling == FP8K_PER_ROW) {
    if (line.has_values(piece)) amax = *line.whole_amax(all, piece);
    stores &= (line.axis ? line.col : line.row) == 0;
  } else if (matrix.scaling == FP8K_PER_1X128) {
    share_amaxes(patch);
  } else {
    amax = warp_max(patch.amax());
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = amax;
    stores &= threadIdx.x % kTileSide == 0;
  }
  __syncthreads();  // all have also read the scales of the tile before
  if (matrix.scaling == FP8K_PER_1X128) amax = own_line_amax();
  if (matrix.scaling == FP8K_PER_128X128) {
#pragma unroll
    for (const uint32_t other : per_warp) amax = larger(amax, other);
  }
  const Scales own = scales_of(matrix, amax);
  scales[threadIdx.x] = own.scale;
  float* const out = line.axis ? matrix.along[1].scale_inv : matrix.along[0].scale_inv;
  if (stores) out[scale_index(matrix, line.axis, line.row, line.col)] = own.scale_inv;
  if (line.has_values(piece) && line.axis == first_axis(matrix)) stats.add_block(amax, own.scale);
  __syncthreads();
  return scales;
}

// `scale(axis, i)` is that of row or column `i` of the patch.
template <class F, bool Hardware, class T, class Scale>
__device__ __forceinline__ void store_patch(const fp8k_quantize_operand_args& matrix,
                                            const Patch<T>& patch, uint32_t top, uint32_t col,
                                            Scale scale) {
  const int width = valid_in(matrix.cols, col), height = valid_in(matrix.padded_rows, top);
  if (width == 0 || height == 0) return;
  // Stores the patch's rows or columns, of which `lines` exist and have `length` elements.
  const auto store_lines = [&](uint8_t* out, int64_t stride, int axis, int lines, int length,
                               auto factor) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, out += stride) {
      const auto scaled = [&](float x, int j) { return x * factor(i, j); };
      if (i < lines) {
        store_fp8_run(out, 0, length, encode_run<F, Hardware>(patch.along(axis, i), scaled));
      }
    }
  };
  const int64_t at = top * matrix.cols + col;
  if (uint8_t* const out = matrix.along[1].data) {
    store_lines(out + at, matrix.cols, 1, height, width, [&](int r, int) { return scale(1, r); });
  }
  uint8_t* const out = matrix.along[0].data;
  if (!out) return;
  float of_columns[kRun];
#pragma unroll
  for (int c = 0; c < kRun; ++c) of_columns[c] = scale(0, c);
  if (matrix.for_tensor_cores) {
    store_lines(out + col * matrix.padded_rows + top, matrix.padded_rows, 0, width, height,
                [&](int c, int) { return of_columns[c]; });
  } else {
    store_lines(out + at, matrix.cols, 1, height, width, [&](int, int c) { return of_columns[c]; });
  }
}

// Counts the few runs of a patch that are in the sample, which it reads again.
template <class Scale>
__device__ __forceinline__ void sample_runs(const Piece& piece, const Sample& sample, uint32_t top,
                                            uint32_t col, Scale scale) {
  const fp8k_quantize_operand_args& matrix = piece.matrix;
  const int axis = first_axis(matrix), height = valid_in(matrix.rows, top);
  SampleStats found;
#pragma unroll 1
  for (int r = 0; r < height; ++r) {
    const int width = sample.has(top + r, col) ? valid_in(matrix.cols, col) : 0;
#pragma unroll 1
    for (int c = 0; c < width; ++c) {
      const float x = element_at(matrix.x, matrix.dtype, (top + r) * matrix.cols + col + c);
      found.add_element(x, scale(axis, axis ? r : c), matrix.format);
    }
  }
  if (found.seen) atomicAdd(piece.zeros + kSeen, found.seen);
  if (found.saturated) atomicAdd(piece.zeros + kSaturated, found.saturated);
  if (found.flushed) atomicAdd(piece.zeros + kFlushed, found.flushed);
}

template <class T>
__device__ __forceinline__ void sum_tile(const GroupsArgs& all, const Piece& piece,
                                         const Patch<T>& patch, uint32_t left) {
  alignas(16) __shared__ float per_patch[kPatches][kTileSide];
#pragma unroll
  for (int c = 0; c < kRun; ++c) {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < kRun; ++r) sum += patch.at(r, c);
    per_patch[patch_row() / kRun][patch_col() + c] = sum;
  }
  __syncthreads();
  if (threadIdx.x < kTileSide && left + threadIdx.x < all.args.cols) {
    float sum = 0;
#pragma unroll
    for (const auto& sums : per_patch) sum += sums[threadIdx.x];
    all.args.partial_sums[piece.slot * all.args.cols + left + threadIdx.x] = sum;
  }
  __syncthreads();
}

// Without the FP8 convert, a patch of float32 leaves too few registers for a second block.
template <class T, bool Hardware>
__global__ void __launch_bounds__(kThreads, Hardware || sizeof(T) == 2 ? kTileBlocks : 1)
    cast_groups_kernel(Skip skip, GroupsArgs all) {
  if (skip) return;
  const bool per_tensor = all.args.scaling == FP8K_PER_TENSOR;
  for (uint32_t number = blockIdx.x; number < all.pieces; number += gridDim.x) {
    const Piece piece(all, number);
    if (piece.is_empty()) continue;
    const fp8k_quantize_operand_args& matrix = piece.matrix;
    const bool is_delayed = delayed_scale_of(matrix) != 0;
    const float common = per_tensor ? common_scales(matrix, piece.zeros + kAmax).scale : 0;
    const Sample sample(matrix.stats ? matrix.rows : 0, matrix.cols);
    const uint32_t top = piece.top + patch_row();
    SampleStats stats;
    for (uint32_t left = piece.left; left < piece.right; left += kTileSide) {
      const uint32_t col = left + patch_col();
      const Patch<T> patch(matrix, top, col);
      if (is_delayed) stats.amax = larger(stats.amax, patch.amax());
      const float* const lines = per_tensor ? nullptr : scale_tile(all, piece, patch, left, stats);
      const auto scale = [&](int axis, int i) {
        return per_tensor ? common : lines[(axis ? patch_row() : kTileSide + patch_col()) + i];
      };
      if (matrix.column_sums) sum_tile(all, piece, patch, left);
      matrix.format == FP8K_E4M3 ? store_patch<E4M3, Hardware>(matrix, patch, top, col, scale)
                                 : store_patch<E5M2, Hardware>(matrix, patch, top, col, scale);
      if (matrix.stats) sample_runs(piece, sample, top, col, scale);
    }
    if (is_delayed || matrix.stats) raise_by_warp(piece.zeros + kAmax, stats.amax);
    if (matrix.stats) raise_by_warp(piece.zeros + kInvertedScale, stats.inverted_scale);
  }
}

__device__ __forceinline__ void finish_group(const fp8k_quantize_operand_args& matrix,
                                             uint32_t* zeros) {
  SampleStats stats = {zeros[kAmax], zeros[kInvertedScale], zeros[kSeen], zeros[kSaturated],
                       zeros[kFlushed]};
  const float amax = bit_cast<float>(stats.amax);
  if (matrix.scaling == FP8K_PER_TENSOR) {
    const Scales scales = common_scales(matrix, zeros + kAmax);
    stats.add_block(0, scales.scale);
#pragma unroll
    for (const fp8k_quantized& out : matrix.along) {
      if (out.data) *out.scale_inv = (is_finite(amax) ? scales : nan_scales()).scale_inv;
    }
  }
  if (matrix.stats) write_stats(stats, matrix.stats);
  if (matrix.pending && is_finite(amax)) atomic_max(matrix.pending, stats.amax);
  for (int i = kAmax; i <= kFlushed; ++i) zeros[i] = 0;
}

FP8K_INLINE int64_t whole_lines(const fp8k_quantize_groups_args& args) {
  return args.scaling == FP8K_PER_ROW ? args.rows + args.groups * args.cols : 0;
}

FP8K_INLINE int64_t sum_count(const fp8k_quantize_groups_args& args) {
  return args.column_sums ? args.groups * args.cols : 0;
}

__global__ void __launch_bounds__(kThreads) finish_groups_kernel(Skip skip, GroupsArgs all) {
  if (skip) return;
  const fp8k_quantize_groups_args& args = all.args;
  for (int64_t group = first_item(); group < args.groups; group += item_stride()) {
    if (rows_of(args, group)) finish_group(matrix_of(args, group), all.zeros + group * kPerGroup);
  }
  for (int64_t i = first_item(); i < whole_lines(args); i += item_stride()) {
    all.line_amaxes()[i] = 0;
  }
  for (int64_t i = first_item(); i < sum_count(args); i += item_stride()) {
    const int64_t group = i / args.cols;
    const float* part = args.partial_sums + scale_slot_of(args, group) * args.cols + i % args.cols;
    float sum = 0;
    for (int64_t left = rows_of(args, group); left > 0; left -= kTileSide, part += args.cols) {
      sum += *part;
    }
    set_element(args.column_sums, args.sums_dtype, i, sum);
  }
}

}  // namespace

fp8k_error quantize_groups(const fp8k_context& context, const fp8k_quantize_groups_args& args) {
  const int64_t slots = FP8K_GROUP_SLOT(args.rows, args.groups, kTileSide);
  const int64_t strips = ceil_div(args.cols, kTileSide);
  if (fp8k_error error = check_sides(slots * kTileSide, args.cols)) return error;
  // Wider pieces look up their group less often, but there must be several waves of them.
  const int64_t wanted = slots * strips / (8 * kTileBlocks * multiprocessors(context.device));
  const int64_t across = ceil_div(strips, larger<int64_t>(1, smaller<int64_t>(8, wanted)));
  if (fp8k_error error = check_sides(slots * across, 0)) return error;
  const GroupsArgs all = {args, uint32_t(ceil_div(strips, across) * kTileSide), uint32_t(across),
                          uint32_t(slots * across), context.zeros};
  const fp8k_error error = with_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.scaling == FP8K_PER_TENSOR || args.scaling == FP8K_PER_ROW) {
      if (fp8k_error error = launch(context, group_amaxes_kernel<T>, all.pieces, all)) return error;
    }
    const auto kernel =
        is_hardware(context) ? cast_groups_kernel<T, true> : cast_groups_kernel<T, false>;
    return launch(context, kernel, all.pieces, all);
  });
  if (error) return error;
  const int64_t items = larger(args.groups, larger(whole_lines(args), sum_count(args)));
  return launch(context, finish_groups_kernel, ceil_div(items, kThreads), all);
}

}  // namespace fp8k::cuda

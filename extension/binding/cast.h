// Quantizes one of a layer's matrices for its GEMMs, with one call of fp8k_quantize_operand.
#pragma once

#include "operand.h"

namespace fp8ext {
namespace {

// The axes along which GEMMs will contract a quantized matrix.
struct Axes {
  bool rows, cols;
  static Axes only(int axis) { return {axis == 0, axis == 1}; }
};

// A layer's fp8_state, which it may lack.
class History {
 public:
  History(const MaybeTensor& state, const Tensor& like)
      : width_(state ? state->numel() / kRoles : 0),
        rows_(floats("fp8_state", state, kRoles * width_, like)) {
    TORCH_CHECK_VALUE(!state || width_ > FP8K_STATE_RING,
                      "fp8_state is too small to hold an amax history");
  }

  float* scale(Role role) const { return field(role, FP8K_STATE_SCALE); }
  float* pending(Role role) const { return field(role, FP8K_STATE_PENDING); }

 private:
  float* field(Role role, int column) const {
    return rows_ ? rows_ + role * width_ + column : nullptr;
  }

  int64_t width_;
  float* rows_;
};

// On a GPU, tokens are padded as cuBLASLt needs, whichever back end multiplies: torch.compile must
// know the sizes first.
int64_t padded_rows(const Tensor& x, Role role) {
  return x.is_cuda() && role != kWeight ? round_up(x.size(0), 16) : x.size(0);
}

// Returns what a GPU needs for `count` sums of each column of `x`. `room` keeps it alive.
float* room_for_partial_sums(Tensor& room, int count, const Tensor& x) {
  if (!x.is_cuda()) return nullptr;
  room = allocate({count, ceil_div(x.size(0), 128), x.size(1)}, at::kFloat, x);
  return room.data_ptr<float>();
}

void run_quantize_operand(Context& context, const fp8k_quantize_operand_args& args) {
  context.reserve_zeros(FP8K_ZEROS(args.padded_rows, args.cols), false);
  context.call(fp8k_quantize_operand, &args);
}

// Makes `args` describe the contiguous matrix `x`.
void set_matrix(fp8k_quantize_operand_args& args, const Tensor& x) {
  args.x = x.data_ptr();
  args.dtype = kernel_dtype(x.scalar_type());
  args.rows = args.padded_rows = x.size(0);
  args.cols = x.size(1);
}

// A contiguous matrix, quantized along one axis or both.
class Cast {
 public:
  // `args` has the work that the kernel does besides.
  Cast(Context& context, const LayerSettings& settings, const History& history, const Tensor& x,
       Role role, Axes axes, fp8k_quantize_operand_args args) {
    const bool per_tensor = settings.scaling == FP8K_PER_TENSOR;
    // Tensor cores read the contracted axis last. Other GEMMs need the data only once.
    is_one_ = axes.rows && axes.cols && per_tensor && !settings.cublaslt;
    for (int axis = axes.cols; axis >= (axes.rows && !is_one_ ? 0 : 1); --axis) {
      Operand& q = along_[axis] = {settings, role, axis, padded_rows(x, role), x.size(1)};
      q.has_tensor_core_scales = settings.cublaslt && q.has_blocks();
      Tensor& data = axis == 0 && settings.cublaslt ? q.data_t : q.data;
      data = allocate({q.numel()}, at::kByte, x);
      q.scale_inv = allocate({scale_count(q)}, at::kFloat, x);
      if (x.numel()) args.along[axis] = {data.data_ptr<uint8_t>(), q.scale_inv.data_ptr<float>()};
    }
    if (x.numel()) {
      set_matrix(args, x);
      args.padded_rows = padded_rows(x, role);
      args.format = settings.format_of(role);
      args.scaling = settings.scaling_of(role);
      args.margin = settings.margin;
      args.power_of_two = settings.power_of_two;
      args.delayed_scale = settings.delayed ? history.scale(role) : nullptr;
      args.for_tensor_cores = settings.cublaslt;
    } else {
      args.stats = args.pending = nullptr;
    }
    if (x.numel() || args.record.stats || args.convert.count) run_quantize_operand(context, args);
  }

  bool is_one() const { return is_one_; }
  Operand& operator[](int axis) { return along_[axis || is_one_]; }

  static int64_t scale_count(const Operand& q) {
    if (!q.has_tensor_core_scales || q.scaling != FP8K_PER_128X128) {
      return Layout(q.shape, q.block).scale_count;
    }
    return ceil_div(q.shape[1 - q.axis], 128) * round_up(ceil_div(q.shape[q.axis], 128), 4);
  }

 private:
  Operand along_[2];
  bool is_one_;
};

// Quantizes a layer's input. It returns the statistics, and the flat FP8 data and inverse scales
// for the forward pass. With `keep` the last two tensors are those for the backward pass, which may
// be the same two. Their data is transposed if the settings are for cuBLASLt.
std::vector<Tensor> cast_input(Context& context, const LayerSettings& settings,
                               const History& history, const Tensor& x, bool keep,
                               fp8k_quantize_operand_args args) {
  const Tensor stats = allocate({FP8K_STATS_SIZE}, at::kFloat, x);
  args.stats = stats.data_ptr<float>();
  if (args.record.copy && x.numel()) args.record.stats = args.stats;
  Cast cast(context, settings, history, x, kInput, {keep, true}, args);
  if (!keep || cast.is_one()) return {stats, cast[1].data, cast[1].scale_inv};
  const Tensor& saved = settings.cublaslt ? cast[0].data_t : cast[0].data;
  return {stats, cast[1].data, cast[1].scale_inv, saved, cast[0].scale_inv};
}

// Returns a number that is the same for as long as a cast of the contiguous `x` may be used again.
// On the CPU it follows from the bytes. A GPU could tell those only after a wait, and there it
// stands for the stream and the captured graph, outside which the cast may not have run.
int64_t fingerprint(const Context& context, const Tensor& x) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  if (x.is_cuda()) return context.capture_id() * kOdd + uintptr_t(context.stream());
  std::vector<uint64_t> sums(ceil_div(x.nbytes(), FP8K_CHECKSUM_CHUNK));
  float unchanged;
  const fp8k_checksum_args args = {x.data_ptr(), int64_t(x.nbytes()), sums.data(), &unchanged};
  context.call(fp8k_checksum, &args);
  uint64_t all = 0;
  for (const uint64_t sum : sums) all = (all ^ all >> 32) * kOdd + sum;
  return all;
}

}  // namespace
}  // namespace fp8ext

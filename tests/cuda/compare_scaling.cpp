// Compares rescale and update_histories.
#include "harness.h"

namespace {

std::vector<float> numbers(int64_t count, float step) {
  std::vector<float> out(count);
  for (int64_t i = 0; i < count; ++i) out[i] = step * float(1 + i * 7 % 11);
  return out;
}

// The bits of `variant` choose the kinds of scales, and whether there is a bias.
void compare_rescale(const Case& c, fp8k_dtype out_dtype, int variant) {
  compare("rescale" + c.name(), [&](const fp8k_context& context) {
    const int64_t count = c.rows * c.cols;
    Buffer x(mixed(count, c.dtype), c.shift * size_of(c.dtype));
    Buffer out(count * size_of(out_dtype), c.shift * size_of(out_dtype));
    const bool each = variant & 1, scaled = variant & 2;
    const auto of_rows = numbers(each ? c.rows : 1, 0.3f),
               of_cols = numbers(each ? c.cols : 1, 1.7f);
    const auto bias = numbers(c.cols, -0.1f);
    const fp8k_rescale_args args = {x.data(),
                                    c.dtype,
                                    c.rows,
                                    c.cols,
                                    scaled ? of_rows.data() : nullptr,
                                    scaled ? of_cols.data() : nullptr,
                                    each,
                                    each,
                                    variant & 4 ? bias.data() : nullptr,
                                    out.data(),
                                    out_dtype};
    check(fp8k_rescale(&context, &args));
    return Buffer::joined({&out});
  });
}

// More layers than one launch takes, with rings of several lengths, through several steps.
void compare_histories() {
  compare("histories", [](const fp8k_context& context) {
    std::vector<std::vector<float>> states(260);
    std::vector<fp8k_history> histories;
    for (std::vector<float>& state : states) {
      const int n = int(histories.size()), length = n % 50 == 0 ? 100 : 1 + n % 3;
      state.resize(FP8K_STATE_ROWS * (FP8K_STATE_RING + length));
      state[FP8K_STATE_CURSOR] = float(n);  // mostly out of range
      histories.push_back({state.data(), length, uint8_t(n % 2), uint8_t(n % 4), n % 5 == 0});
    }
    Bytes all;
    for (int step = 0, n = 0; step < 3; ++step) {
      for (std::vector<float>& state : states) {
        for (size_t row = 0; row < state.size(); row += state.size() / FP8K_STATE_ROWS) {
          state[row + FP8K_STATE_PENDING] = 0.37f * float(n++ % 7);
        }
      }
      const fp8k_update_histories_args args = {histories.data(), int64_t(histories.size())};
      check(fp8k_update_histories(&context, &args));
      for (const std::vector<float>& state : states) {
        const auto* bytes = reinterpret_cast<const uint8_t*>(state.data());
        all.insert(all.end(), bytes, bytes + state.size() * sizeof(float));
      }
    }
    return all;
  });
}

}  // namespace

void compare_scaling() {
  compare_histories();
  compare_rescale({FP8K_BFLOAT16, FP8K_E4M3, 300, 264, 0}, FP8K_BFLOAT16, 7);  // more than a grid
  for (const fp8k_dtype in : {FP8K_FLOAT32, FP8K_BFLOAT16}) {
    for (const fp8k_dtype out : {FP8K_FLOAT32, FP8K_FLOAT16, FP8K_BFLOAT16}) {
      for (const int variant : {2, 3, 4, 7}) {
        compare_rescale({in, FP8K_E4M3, 17, 33, variant % 2}, out, variant);
        compare_rescale({in, FP8K_E4M3, 5, 64, 0}, out, variant);
      }
    }
  }
}

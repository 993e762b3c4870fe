// Advances an amax history. The CPU is one worker, and on a GPU each lane of a warp is one.
#pragma once

#include "common/numerics.h"

namespace fp8k {
namespace {

// One row of a layer's scaling state: its ring of amaxes, and the scale that follows from them.
class AmaxHistory {
 public:
  FP8K_INLINE AmaxHistory(const fp8k_history& history, int row)
      : history_(history),
        fields_(history.state + int64_t{row} * (FP8K_STATE_RING + history.length)),
        pending_(fields_[FP8K_STATE_PENDING]),
        is_e5m2_(row == FP8K_STATE_ROWS - 1 && history.gradient_format == FP8K_E5M2) {
    const float cursor = fields_[FP8K_STATE_CURSOR];  // may come from a corrupt checkpoint
    cursor_ = cursor >= 0 && cursor < float(history.length) ? int(cursor) : 0;
  }

  // Returns the bits of the largest amax in this worker's part of the ring, after advance().
  FP8K_INLINE uint32_t max_amax(int worker, int workers) const {
    uint32_t best = 0;
    for (int i = worker; i < history_.length; i += workers) {
      const float amax = i == cursor_ && pending_ > 0 ? pending_ : fields_[FP8K_STATE_RING + i];
      if (is_finite(amax)) best = larger(best, magnitude_bits(amax));
    }
    return best;
  }

  FP8K_INLINE void advance(uint32_t max_amax_bits) {
    if (pending_ > 0) {
      fields_[FP8K_STATE_RING + cursor_] = pending_;
      fields_[FP8K_STATE_CURSOR] = float((cursor_ + 1) % history_.length);
    }
    const float amax = bit_cast<float>(max_amax_bits);
    const float scale = is_e5m2_ ? scale_from<E5M2>(amax, history_.margin, history_.power_of_two)
                                 : scale_from<E4M3>(amax, history_.margin, history_.power_of_two);
    fields_[FP8K_STATE_SCALE] = max_amax_bits ? scale : 0;
    fields_[FP8K_STATE_PENDING] = 0;
  }

 private:
  fp8k_history history_;
  float* fields_;
  float pending_;
  bool is_e5m2_;
  int cursor_;
};

}  // namespace
}  // namespace fp8k

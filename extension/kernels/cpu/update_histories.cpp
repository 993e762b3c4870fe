#include "common/backend.h"
#include "common/history.h"

fp8k_error fp8k::validate(const fp8k_update_histories_args& args) {
  for (int64_t i = 0; i < args.count; ++i) {
    if (args.histories[i].length < 1) return "a history is empty";
    if (fp8k_error error = check_margin(args.histories[i].margin)) return error;
  }
  return nullptr;
}

fp8k_error fp8k::cpu::update_histories(const fp8k_context&,
                                       const fp8k_update_histories_args& args) {
  for (int64_t i = 0; i < args.count * FP8K_STATE_ROWS; ++i) {
    AmaxHistory amaxes(args.histories[i / FP8K_STATE_ROWS], int(i % FP8K_STATE_ROWS));
    amaxes.advance(amaxes.max_amax(0, 1));
  }
  return nullptr;
}

#include "common/checksum.h"

#include <array>
#include <cstring>

#include "cpu/parallel.h"

namespace fp8k::cpu {
namespace {

using Words = std::array<uint32_t, FP8K_CHECKSUM_CHUNK / 4>;

Words all_keys() {
  Words keys;
  for (uint32_t i = 0; i < keys.size(); ++i) keys[i] = checksum_key(i);
  return keys;
}

uint64_t sum_of(const char* chunk, const Words& keys) {
  uint64_t sum = 0;
  for (size_t i = 0; i < keys.size(); i += 2) {
    uint32_t first, second;
    std::memcpy(&first, chunk + 4 * i, 4);
    std::memcpy(&second, chunk + 4 * i + 4, 4);
    sum += checksum_term(first + keys[i], second + keys[i + 1]);
  }
  return sum;
}

}  // namespace
}  // namespace fp8k::cpu

fp8k_error fp8k::validate(const fp8k_checksum_args& args) {
  return args.bytes % 2 ? "a checksum takes an even number of bytes" : check_matrix(1, args.bytes);
}

fp8k_error fp8k::cpu::checksum(const fp8k_context& context, const fp8k_checksum_args& args) {
  static const Words keys = all_keys();
  std::atomic<bool> has_changed{false};
  const auto update = [&](int64_t i) {
    const char* chunk = static_cast<const char*>(args.x) + i * FP8K_CHECKSUM_CHUNK;
    char padded[FP8K_CHECKSUM_CHUNK];
    if (const int64_t left = args.bytes - i * FP8K_CHECKSUM_CHUNK; left < FP8K_CHECKSUM_CHUNK) {
      std::memset(padded, 0, sizeof padded);
      chunk = static_cast<const char*>(std::memcpy(padded, chunk, left));
    }
    const uint64_t sum = sum_of(chunk, keys);
    if (sum == args.sums[i]) return;
    args.sums[i] = sum;
    has_changed.store(true, std::memory_order_relaxed);
  };
  for_each_item(context, ceil_div(args.bytes, FP8K_CHECKSUM_CHUNK), keys.size(), update);
  if (has_changed) *args.unchanged = 0;
  return nullptr;
}

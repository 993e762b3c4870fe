// Turns flush-to-zero off during a call, since the FP8 bytes must not depend on it. Loading a
// library that GCC 12 or older linked with -ffast-math turns it on, as torch.compile does in 2.4.
#pragma once

#include <cstdint>

namespace fp8k::cpu {
namespace {

// While it lives, this thread computes with subnormals.
class KeepSubnormals {
 public:
  KeepSubnormals() : flushing_(mode() & kFlush) {
    if (flushing_) set_mode(mode() & ~kFlush);
  }
  ~KeepSubnormals() {
    if (flushing_) set_mode(mode() | flushing_);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kFlush = 0x8040;  // FTZ and DAZ in MXCSR
  static Mode mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(Mode value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kFlush = 1 << 24;  // FZ in FPCR
  static Mode mode() {
    Mode value;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void set_mode(Mode value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else  // neither GCC nor PyTorch sets such a mode
  using Mode = uint32_t;
  static constexpr Mode kFlush = 0;
  static Mode mode() { return 0; }
  static void set_mode(Mode) {}
#endif

  const Mode flushing_;
};

}  // namespace
}  // namespace fp8k::cpu

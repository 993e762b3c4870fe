// Which card this is, and how many there are. simulated_gpu/device.py says so when it loads this.
#include "device.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>

namespace simulated {
namespace {

int card_capability = 0, devices = 0;
thread_local int current = 0;

}  // namespace

Counters counters = {};
bool idle = false;

void fail(const char* format, ...) {
  char text[1024] = "simulated GPU: ";
  constexpr size_t kPrefix = sizeof "simulated GPU: " - 1;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text + kPrefix, sizeof text - kPrefix, format, arguments);
  va_end(arguments);
  throw std::runtime_error(text);
}

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

int capability() { return card_capability; }
int device_count() { return devices; }
int current_device() { return current; }

void set_device(int device) {
  if (device < 0 || device >= devices) fail("there is no cuda:%d among %d", device, devices);
  current = device;
}

extern "C" void simulated_configure(int capability, int count) {
  card_capability = capability;
  devices = count;
}

}  // namespace simulated

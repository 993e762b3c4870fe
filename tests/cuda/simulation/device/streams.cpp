// Streams and events: which work is known to have ended before which.
#include <algorithm>

#include "device.h"

namespace simulated {
namespace {

Clock clocks[std::tuple_size_v<Clock>];  // as the next operation of each stream sees it
Clock host;                              // what the host has waited for precedes all later work
int streams_taken[kMaxDevices];
thread_local int current_numbers[kMaxDevices];

void merge(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

}  // namespace

Stream Stream::from_pool(int device) {
  const auto held = lock();
  return {default_of(device).index + 1 + streams_taken[device]++ % (kStreamsPerDevice - 1)};
}

Stream Stream::from_handle(const void* handle) {
  const uintptr_t index = reinterpret_cast<uintptr_t>(handle);
  if (index >= std::size(clocks)) fail("%p is not a stream", handle);
  return handle ? Stream{int(index)} : default_of(current_device());
}

Stream Stream::current(int device) { return {default_of(device).index + current_numbers[device]}; }

void Stream::make_current() const { current_numbers[device()] = number(); }

Event record_event(Stream stream) {
  const auto held = lock();
  return {clocks[stream.index], capture_of(stream)};
}

void wait_event(Stream stream, const Event& event) {
  const auto held = lock();
  join_capture(stream, event);
  merge(clocks[stream.index], event.clock);
}

void observe(const Event& event) {
  const auto held = lock();
  merge(host, event.clock);
}

void synchronize(const Event& event, const char* cause) {
  const auto held = lock();
  refuse_in_capture(cause);
  ++counters.waits;
  observe(event);
}

void synchronize(Stream stream, const char* cause) { synchronize(record_event(stream), cause); }

void synchronize_device(int device, const char* cause) {
  const auto held = lock();
  Event all;
  for (int i = 0; i < kStreamsPerDevice; ++i) {
    merge(all.clock, clocks[Stream::default_of(device).index + i]);
  }
  synchronize(all, cause);
}

int64_t begin_operation(Stream stream) {
  const auto held = lock();
  return ++clocks[stream.index][stream.index];
}

bool has_ended(Stream earlier, int64_t tick, Stream before_next_on) {
  const auto held = lock();
  return tick <= std::max(host[earlier.index], clocks[before_next_on.index][earlier.index]);
}

}  // namespace simulated

// What simulated_gpu/device.py calls through ctypes. Streams are indices, and events and graphs
// are addresses. A function that fails leaves its message for simulated_take_error().
#include <stdexcept>
#include <string>
#include <utility>

#include "device.h"

using namespace simulated;

namespace {

thread_local std::string error, taken;

template <class Work>
void guarded(Work work) {
  try {
    work();
  } catch (const std::exception& caught) {
    error = caught.what();
  }
}

}  // namespace

extern "C" {

const char* simulated_take_error() { return (taken = std::exchange(error, "")).c_str(); }

Counters* simulated_counters() { return &counters; }
void simulated_set_idle(int value) { idle = value; }

int64_t simulated_current_device() { return current_device(); }
void simulated_set_device(int device) {
  guarded([=] { set_device(device); });
}
void simulated_synchronize_device() {
  guarded([] { synchronize_device(current_device(), "torch.cuda.synchronize"); });
}

int64_t simulated_default_stream(int device) { return Stream::default_of(device).index; }
int64_t simulated_current_stream(int device) { return Stream::current(device).index; }
int64_t simulated_new_stream(int device) { return Stream::from_pool(device).index; }
void* simulated_stream_handle(int stream) { return Stream{stream}.handle(); }
void simulated_set_stream(int stream) { Stream{stream}.make_current(); }
void simulated_synchronize_stream(int stream) {
  guarded([=] { synchronize(Stream{stream}, "Stream.synchronize"); });
}

Event* simulated_record_event(int stream) { return new Event(record_event({stream})); }
void simulated_delete_event(Event* event) { delete event; }
void simulated_observe_event(Event* event) { observe(*event); }
void simulated_wait_event(int stream, Event* event) {
  guarded([=] { wait_event({stream}, *event); });
}
void simulated_synchronize_event(Event* event) {
  guarded([=] { synchronize(*event, "Event.synchronize"); });
}

int64_t simulated_is_capturing() { return capture_of(Stream::current(current_device())) != 0; }
Graph* simulated_new_graph(int64_t pool) {
  retain_pool(pool, 1);
  return new Graph{pool, 0, {}};
}
void simulated_delete_graph(Graph* graph) {
  retain_pool(graph->pool, -1);
  delete graph;
}
void simulated_begin_capture(Graph* graph) {
  guarded([=] { begin_capture(Stream::current(current_device()), graph); });
}
void simulated_end_capture() {
  guarded([] { end_capture(Stream::current(current_device())); });
}
void simulated_replay(Graph* graph) {
  guarded([=] { replay(*graph); });
}

void simulated_empty_cache() { empty_cache(); }
MemoryStats* simulated_memory_stats(int device) { return &memory_stats(device); }

}  // extern "C"

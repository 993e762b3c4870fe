// The capture of a CUDA graph, and its replay. As in torch, there is one capture at a time.
#include <algorithm>
#include <optional>

#include "device.h"

namespace simulated {
namespace {

struct Capture {
  int64_t number;
  Graph* graph;
  std::vector<Stream> streams;  // the first began it
  std::vector<std::function<void()>> undo = {};
  const char* refused = nullptr;
};

std::optional<Capture> capture;
int64_t captures = 0;

}  // namespace

void begin_capture(Stream stream, Graph* graph) {
  const auto held = lock();
  if (capture) fail("another graph is being captured");
  if (!stream.number()) fail("a graph cannot be captured on the default stream");
  graph->device = stream.device();
  capture = Capture{++captures, graph, {stream}};
}

void end_capture(Stream stream) {
  const auto held = lock();
  if (!capture || capture->streams[0].index != stream.index) fail("this stream began no capture");
  const Capture ended = std::move(*capture);
  capture.reset();
  std::for_each(ended.undo.rbegin(), ended.undo.rend(), [](const auto& undo) { undo(); });
  const Clock joined = record_event(stream).clock;
  bool has_all = true;
  for (const Stream other : ended.streams) {
    const Event last = record_event(other);
    has_all &= last.clock[other.index] == joined[other.index];
    observe(last);  // nothing of it has run, so nothing can race with it
  }
  if (ended.refused || !has_all) ended.graph->nodes.clear();
  if (ended.refused) fail("the capture is void: %s waited for the device in it", ended.refused);
  if (!has_all) fail("a stream was forked in the capture, and never joined");
}

void replay(const Graph& graph) {
  refuse_in_capture("a replay");
  for (const Node& node : graph.nodes) node(Stream::current(graph.device));
}

int64_t capture_of(Stream stream) {
  const auto held = lock();
  const auto is_it = [&](Stream other) { return other.index == stream.index; };
  const bool is_in =
      capture && std::any_of(capture->streams.begin(), capture->streams.end(), is_it);
  return is_in ? capture->number : 0;
}

int64_t pool_of(Stream stream) {
  const auto held = lock();
  return capture_of(stream) ? capture->graph->pool : 0;
}

void add_node(Stream stream, Node node) {
  const auto held = lock();
  if (capture_of(stream)) capture->graph->nodes.push_back(std::move(node));
}

void on_capture_end(std::function<void()> undo) {
  const auto held = lock();
  capture->undo.push_back(std::move(undo));
}

void join_capture(Stream stream, const Event& event) {
  const auto held = lock();
  if (!capture || (event.capture == capture->number) == bool(capture_of(stream))) return;
  if (capture_of(stream)) fail("a stream that is being captured waits for work outside the graph");
  if (!stream.number()) fail("the default stream waits for work that is being captured");
  capture->streams.push_back(stream);
}

void refuse_in_capture(const char* cause) {
  const auto held = lock();
  if (!capture) return;
  capture->refused = cause;
  fail("%s waits for the device, which is not permitted while a graph is captured", cause);
}

}  // namespace simulated

// Device memory: a caching allocator like torch's, and the accesses that each allocation has seen.
//
// A freed block goes to the next request of its size on its stream, and keeps its accesses. So a
// missing record_stream() shows as a race, when the block is used again.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <tuple>

#include "device.h"

namespace simulated {
namespace {

constexpr int kPattern = 0xff;
constexpr size_t kAlignment = 512, kMostCached = size_t{1} << 30, kMostAccesses = 32;

struct Access {
  Stream stream;
  int64_t tick;
  Range range;
  bool writes;
  const char* name;
};

struct Block {
  char* data;
  size_t bytes;
  Stream stream;
  int64_t pool;
  size_t written;          // from here on it still holds the pattern
  int64_t generation = 0;  // odd while it is in use
  std::vector<Access> accesses = {};
  std::vector<int> recorded_streams = {};

  ~Block() { std::free(data); }
  bool is_live() const { return generation % 2; }
  auto key() const { return std::make_tuple(stream.index, pool, bytes); }
};

struct Heap {
  std::map<const char*, std::shared_ptr<Block>, std::greater<>> blocks;
  std::map<std::tuple<int, int64_t, size_t>, std::vector<Block*>> cached;
  std::map<int64_t, int> graphs_of_pool;
  size_t cached_bytes = 0;  // outside the pools of graphs
  MemoryStats stats[kMaxDevices] = {};
};

Heap& heap = *new Heap;  // tensors are still freed while the process exits

const std::shared_ptr<Block>* block_at(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  const auto found = heap.blocks.lower_bound(address);
  const bool inside = found != heap.blocks.end() && address < found->first + found->second->bytes;
  return inside ? &found->second : nullptr;
}

template <class T, class Test>
void erase_if(std::vector<T>& items, Test test) {
  items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

}  // namespace

void* allocate(int device, size_t bytes) {
  if (!bytes) return nullptr;
  const auto held = lock();
  const Stream stream = Stream::current(device);
  const int64_t pool = pool_of(stream);
  std::vector<Block*>& cached = heap.cached[{stream.index, pool, bytes}];
  Block* block;
  if (cached.empty()) {
    // The gap after each block is where an overrun lands.
    void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 2) * kAlignment);
    if (!data) fail("out of memory, for %zu bytes", bytes);
    block = new Block{static_cast<char*>(data), bytes, stream, pool, bytes};
    heap.blocks[block->data].reset(block);
  } else {
    block = cached.back();
    cached.pop_back();
    if (!pool) heap.cached_bytes -= bytes;
  }
  std::memset(block->data, kPattern, block->written);
  block->written = 0;
  ++block->generation;
  MemoryStats& stats = heap.stats[device];
  stats.peak = std::max(stats.peak, stats.current += bytes);
  return block->data;
}

void release(void* address) {
  if (!address) return;
  const auto held = lock();
  Block& block = **block_at(address);
  ++block.generation;
  for (const int index : block.recorded_streams) {  // torch would wait for them before reusing it
    erase_if(block.accesses, [&](const Access& one) { return one.stream.index == index; });
  }
  block.recorded_streams.clear();
  heap.stats[block.stream.device()].current -= block.bytes;
  heap.cached[block.key()].push_back(&block);
  if (!block.pool && (heap.cached_bytes += block.bytes) > kMostCached) empty_cache();
}

void record_stream(const void* address, Stream stream) {
  const auto held = lock();
  const auto* block = block_at(address);
  if (block && (*block)->stream.index != stream.index) {
    (*block)->recorded_streams.push_back(stream.index);
  }
}

void empty_cache() {
  const auto held = lock();
  for (auto entry = heap.cached.begin(); entry != heap.cached.end();) {
    if (heap.graphs_of_pool[std::get<1>(entry->first)]) {
      ++entry;
      continue;
    }
    for (const Block* block : entry->second) heap.blocks.erase(heap.blocks.find(block->data));
    entry = heap.cached.erase(entry);
  }
  heap.cached_bytes = 0;
}

void retain_pool(int64_t pool, int change) {
  const auto held = lock();
  heap.graphs_of_pool[pool] += change;
}

MemoryStats& memory_stats(int device) { return heap.stats[device]; }

Operation::Operation(Stream stream, const char* name)
    : stream_(stream), name_(name), tick_(begin_operation(stream)) {}

Range Operation::allocation_at(const void* address, bool peer) const {
  const auto held = lock();
  const auto* found = block_at(address);
  if (!found) fail("%s was given %p, a host pointer or one past its allocation", name_, address);
  const Block& block = **found;
  if (!block.is_live() && !block.pool) fail("%s uses memory that has been freed", name_);
  if (!peer && block.stream.device() != stream_.device()) {
    fail("%s runs on cuda:%d, and was given memory of cuda:%d", name_, stream_.device(),
         block.stream.device());
  }
  return {block.data, block.data + block.bytes};
}

void Operation::preserve(Range range) const {
  const auto held = lock();
  if (!capture_of(stream_)) return;
  const std::shared_ptr<Block> block = *block_at(range.begin);
  on_capture_end([=, generation = block->generation, old = std::vector(range.begin, range.end)] {
    if (block->generation != generation) return;
    std::copy(old.begin(), old.end(), const_cast<char*>(range.begin));
  });
}

void Operation::order(Range range, bool writes) const {
  const auto held = lock();
  Block& block = **block_at(range.begin);
  for (const Access& other : block.accesses) {
    const bool overlaps = other.range.begin < range.end && range.begin < other.range.end;
    if (overlaps && (writes || other.writes) && !has_ended(other.stream, other.tick, stream_)) {
      fail(
          "a race: %s on stream %d of cuda:%d %s memory that %s %s on stream %d of cuda:%d, and "
          "does not wait for it",
          name_, stream_.number(), stream_.device(), writes ? "writes" : "reads", other.name,
          other.writes ? "writes" : "reads", other.stream.number(), other.stream.device());
    }
  }
  // Whatever would race with one of these now races with the new access.
  erase_if(block.accesses, [&](const Access& other) {
    const bool is_covered = range.begin <= other.range.begin && other.range.end <= range.end;
    return is_covered && (writes || (!other.writes && other.stream.index == stream_.index));
  });
  if (block.accesses.size() == kMostAccesses) block.accesses.erase(block.accesses.begin());
  block.accesses.push_back({stream_, tick_, range, writes, name_});
  if (writes) block.written = std::max<size_t>(block.written, range.end - block.data);
}

void Operation::access(const void* address, size_t bytes, bool writes, bool peer) const {
  if (!bytes) return;
  const Range range = {static_cast<const char*>(address),
                       static_cast<const char*>(address) + bytes};
  if (range.end > allocation_at(address, peer).end) fail("%s goes past its allocation", name_);
  order(range, writes);
  if (writes) preserve(range);
}

}  // namespace simulated

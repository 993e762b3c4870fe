// Tells a CPU build of torch that it has CUDA devices: their allocator, guard and hooks.
//
// Methods lack `override`, because which of them torch has depends on its release.
#include "backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>
#include <map>

#include "release.h"

#if TORCH_RELEASE >= 203
#define CONST_BEFORE_2_3
#else
#define CONST_BEFORE_2_3 const
#endif

namespace simulated {
namespace {

c10::Device cuda(int index) { return {c10::kCUDA, c10::DeviceIndex(index)}; }
int index_of(c10::DeviceIndex index) { return index < 0 ? current_device() : index; }

c10::Stream torch_stream(Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, cuda(stream.device()), stream.index);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) CONST_BEFORE_2_3 {
    void* data = simulated::allocate(current_device(), bytes);
    return {data, data, release, cuda(current_device())};
  }
  void copy_data(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }
};

auto& pinned = *new std::map<const void*, size_t, std::greater<>>;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) CONST_BEFORE_2_3 {
    const auto held = lock();
    void* data = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    pinned[data] = bytes;
    const auto free = [](void* address) {
      const auto held = lock();
      pinned.erase(address);
      std::free(address);
    };
    return {data, data, free, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept { return device_count(); }
  c10::Device getDevice() const { return cuda(current_device()); }
  void setDevice(c10::Device device) const { set_device(index_of(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const {
    synchronize_device(index_of(index), "synchronize");
  }

  c10::Stream getStream(c10::Device device) const noexcept {
    return torch_stream(Stream::current(index_of(device.index())));
  }
  c10::Stream getDefaultStream(c10::Device device) const {
    return torch_stream(Stream::default_of(index_of(device.index())));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const {
    return getNewStream(device, 0);
  }
  c10::Stream getNewStream(c10::Device device, int) const {
    return torch_stream(Stream::from_pool(index_of(device.index())));
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept {
    const c10::Stream before = getStream(stream.device());
    stream_of(stream).make_current();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const {
    observe(record_event(stream_of(stream)));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const {
    synchronize(stream_of(stream), "Stream.synchronize");
  }
  bool isStreamCapturing(const c10::Stream& stream) const { return capture_of(stream_of(stream)); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const {
    record_stream(data.get(), stream_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const {
    if (!*event) *event = new Event;
    as_event(*event) = record_event(stream_of(stream));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const {
    if (event) wait_event(stream_of(stream), as_event(event));
  }
  bool queryEvent(void* event) const {
    if (event) observe(as_event(event));
    return true;
  }
  void synchronizeEvent(void* event) const {
    if (event) synchronize(as_event(event), "Event.synchronize");
  }
};

#if TORCH_RELEASE >= 201
using HookIndex = c10::DeviceIndex;
#else
using HookIndex = int64_t;
#endif

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const {}
  void initCUDA() const {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return device_count(); }
  bool hasCUDA() const { return device_count(); }
  bool hasPrimaryContext(HookIndex) const { return true; }
  int getNumGPUs() const { return device_count(); }
  c10::DeviceIndex deviceCount() const { return device_count(); }
  HookIndex current_device() const { return simulated::current_device(); }
  c10::DeviceIndex getCurrentDevice() const { return simulated::current_device(); }
  void deviceSynchronize(HookIndex index) const {
    synchronize_device(index_of(index), "synchronize");
  }

  c10::Allocator* getCUDADeviceAllocator() const { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* address) const { return is_pinned(address); }
  bool isPinnedPtr(void* address) const { return is_pinned(address); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const { return at::detail::createCPUGenerator(); }
};

const c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new Guard);
const c10::AllocatorRegisterer<c10::kCUDA> allocator(device_allocator());

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  const auto held = lock();
  const auto found = pinned.lower_bound(address);
  return found != pinned.end() && uintptr_t(address) <= uintptr_t(found->first) + found->second;
}

}  // namespace simulated

namespace at {
using SimulatedHooks = simulated::Hooks;
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, SimulatedHooks);
}  // namespace at

c10::cuda::CUDAStream c10::cuda::getCurrentCUDAStream(DeviceIndex device) {
  const auto stream = simulated::Stream::current(simulated::index_of(device));
  return {static_cast<cudaStream_t>(stream.handle())};
}

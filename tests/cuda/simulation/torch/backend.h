#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "device.h"

namespace simulated {

c10::Allocator* device_allocator();  // on the current device and stream
bool is_pinned(const void* address);

inline Stream stream_of(c10::Stream stream) { return {int(stream.id())}; }

}  // namespace simulated

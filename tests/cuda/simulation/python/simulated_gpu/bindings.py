"""What torch._C has only in a CUDA build. torch.cuda's own Python then runs on it unchanged."""

from __future__ import annotations

import ctypes
import itertools
import sys
import time
import types
import weakref
from typing import Any

from simulated_gpu import cards
from simulated_gpu.device import call

_C: Any = sys.modules["torch._C"]
_CUDA = 1  # c10::DeviceType
_PACKS_STREAMS = not hasattr(_C.Stream, "stream_id")  # into one integer, before 2.0
_pools = itertools.count(1)


def _stream_fields(index: int, device: int) -> Any:
    return _CUDA << 56 | device << 48 | index if _PACKS_STREAMS else (index, device, _CUDA)


def _device_or_current(device: int) -> int:
    return device if device >= 0 else int(call("current_device"))


class StreamBase(_C.Stream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, priority: int = 0, **fields: int) -> StreamBase:
        if not fields:
            device = call("current_device")
            new = _stream_fields(call("new_stream", device), device)
            names = ("stream_id", "device_index", "device_type")
            fields = {"_cdata": new} if _PACKS_STREAMS else dict(zip(names, new))
        self: StreamBase = super().__new__(cls, **fields)
        self.__dict__.update({"_cdata": fields["_cdata"]} if _PACKS_STREAMS else {})
        return self

    @property
    def cuda_stream(self) -> int:
        return int(call("stream_handle", _index_of(self)))

    def query(self) -> bool:
        event = EventBase()
        event.record(self)
        return event.query()

    def synchronize(self) -> None:
        call("synchronize_stream", _index_of(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _C.Stream) and _index_of(self) == _index_of(other)


def _index_of(stream: Any) -> int:
    return int(stream._cdata & 0xFFFF if _PACKS_STREAMS else stream.stream_id)


def _set_stream(packed: int = 0, *, stream_id: int = 0, device_index: int = 0, **_: int) -> None:
    if _PACKS_STREAMS:
        stream_id, device_index = packed & 0xFFFF, packed >> 48 & 0xFF
    call("set_device", device_index)
    call("set_stream", stream_id)


class EventBase:
    cuda_event = 0
    device = None

    def __new__(cls, **_: bool) -> EventBase:
        return super().__new__(cls)

    def record(self, stream: Any) -> None:
        self.cuda_event = call("record_event", _index_of(stream))
        self.device, self._time = stream.device, time.perf_counter()
        weakref.finalize(self, call, "delete_event", self.cuda_event)

    def wait(self, stream: Any) -> None:
        if self.cuda_event:
            call("wait_event", _index_of(stream), self.cuda_event)

    def query(self) -> bool:
        if self.cuda_event:
            call("observe_event", self.cuda_event)
        return True

    def synchronize(self) -> None:
        if self.cuda_event:
            call("synchronize_event", self.cuda_event)

    def elapsed_time(self, end: EventBase) -> float:
        """Return the host's milliseconds, which say nothing of a real card."""
        return 1e3 * (end._time - self._time)


class GraphBase:
    _graph = 0

    def __new__(cls, *_: object) -> GraphBase:
        return super().__new__(cls)

    def capture_begin(self, pool: tuple[int, int] | None = None, **_: object) -> None:
        self._pool = pool or _new_pool()
        self._graph = call("new_graph", self._pool[1])
        self._delete = weakref.finalize(self, call, "delete_graph", self._graph)
        call("begin_capture", self._graph)

    def capture_end(self) -> None:
        call("end_capture")

    def instantiate(self) -> None:
        """Do nothing: a captured graph is ready as it is."""

    def replay(self) -> None:
        if not self._graph:
            raise RuntimeError("simulated GPU: this graph has not been captured")
        call("replay", self._graph)

    def reset(self) -> None:
        if self._graph:
            self._delete()
        self._graph = 0

    def pool(self) -> tuple[int, int]:
        return self._pool


def _new_pool() -> tuple[int, int]:
    return 0, next(_pools)


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    before: int = call("current_device")
    call("set_device", device)
    return before


def _memory(device: int) -> Any:
    """Return the bytes in use, and their peak."""
    return (ctypes.c_int64 * 2).from_address(call("memory_stats", _device_or_current(device)))


def _memory_stats(device: int) -> dict[str, Any]:
    stats = {"all": dict(zip(("current", "peak"), _memory(device)))}
    return {f"{kind}_bytes": stats for kind in ("allocated", "requested", "reserved", "active")}


def _reset_peak(device: int) -> None:
    _memory(device)[1] = _memory(device)[0]


def _memory_info(device: int) -> tuple[int, int]:
    total = cards.card().total_memory
    return max(total - _memory(device)[0], 0), total


def _initialise() -> None:
    if not cards.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    cuda: Any = sys.modules["torch.cuda"]
    cuda.default_generators = tuple(_C.Generator() for _ in range(cards.device_count()))
    for device, generator in enumerate(cuda.default_generators):
        sys.modules["torch"].ops.simulated.set_generator(device, generator._cdata)
    cuda._get_device_properties = lambda _: cards.card()


def _stream_getter(name: str) -> Any:
    def get(device: int) -> Any:
        device = _device_or_current(device)
        return _stream_fields(call(name, device), device)

    return get


def install(module: types.ModuleType) -> None:
    vars(module).update(
        {"has_cuda" if "has_cuda" in vars(module) else "_has_cuda": True},
        _CudaStreamBase=StreamBase,
        _CudaEventBase=EventBase,
        _CUDAGraph=GraphBase,
        _CudaDeviceProperties=cards.Card,
        _cudart=types.SimpleNamespace(cudaMemGetInfo=_memory_info),
        _cuda_init=_initialise,
        _cuda_getCompiledVersion=lambda: 13000,
        _nccl_version=lambda: 2 << 32,
        _nccl_version_suffix=lambda: b"simulated",
        _cuda_getArchFlags=lambda: "sm_80 sm_90 sm_100",
        _cuda_getDeviceCount=cards.device_count,
        _cuda_getDevice=lambda: call("current_device"),
        _cuda_setDevice=lambda device: call("set_device", device),
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=lambda device: _exchange_device(device),  # Dynamo wants two
        _cuda_canDeviceAccessPeer=lambda *_: False,
        _cuda_synchronize=lambda: call("synchronize_device"),
        _cuda_sleep=lambda _: None,  # a missing wait is an error here, however long work takes
        _cuda_getCurrentStream=_stream_getter("current_stream"),
        _cuda_getDefaultStream=_stream_getter("default_stream"),
        _cuda_getCurrentRawStream=lambda at: call("stream_handle", call("current_stream", at)),
        _cuda_setStream=_set_stream,
        _cuda_isCurrentStreamCapturing=lambda: bool(call("is_capturing")),
        _graph_pool_handle=_new_pool,
        _cuda_emptyCache=lambda: call("empty_cache"),
        _host_emptyCache=lambda: None,
        _cuda_clearCublasWorkspaces=lambda: None,
        _cuda_cudaCachingAllocator_is_enabled=lambda: True,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_CUDAAllocator_AllocatorState=object,  # Inductor imports these two
        _set_cached_tensors_enabled=lambda _: None,
        _is_flash_attention_available=lambda: True,
    )

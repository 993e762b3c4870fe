"""Real processes on one machine, joined by torch.distributed, for tests to run functions on."""

from __future__ import annotations

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8ext._native import compat
from fp8ext.testing.gloo import keep_versions, supply_events, supply_the_mean

_GRACE_SECONDS = 2  # that the other ranks get to report, once one has failed


class Ranks:
    """`size` processes, which start on the first `run` and last until `close`.

    Args:
        device: "cpu" for gloo, or "cuda" for NCCL with a GPU for each rank.
        timeout: Seconds for one `run`.
    """

    def __init__(self, size: int, device: str = "cpu", *, timeout: float = 240) -> None:
        if reason := self.why_unavailable(size, device):
            raise RuntimeError(reason)
        self.size, self.device, self.timeout = size, device, timeout
        self.backend = "nccl" if device == "cuda" else "gloo"
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self._cleanup = contextlib.ExitStack()

    @staticmethod
    def why_unavailable(size: int, device: str) -> str | None:
        if device not in ("cpu", "cuda") or size < 1:
            raise ValueError(
                f"expected 1 or more ranks on 'cpu' or 'cuda', not {size} on {device!r}"
            )
        if not dist.is_available():
            return "this PyTorch has no torch.distributed"
        if device == "cpu":
            return None if dist.is_gloo_available() else "this PyTorch has no gloo"
        if (count := torch.cuda.device_count()) < size:
            return f"NCCL needs a GPU for each of {size} rank(s), and this job has {count}"
        return None if dist.is_nccl_available() else "this PyTorch has no NCCL"

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(*args)` on every rank, and return the results in their order.

        The function must be one that pickle can name. If a rank raises, dies or hangs, this raises
        an AssertionError with what each rank said, and the next call starts new processes.
        """
        answers: dict[int, tuple[bool, Any]] = {}
        try:
            self._start()
            for _, pipe in self._workers:
                pipe.send((function, args))
            self._collect(answers)
        finally:
            passed = len(answers) == self.size and all(ok for ok, _ in answers.values())
            if not passed:
                self.close()
        if not passed:
            said = (answers.get(rank, (False, "no answer in time")) for rank in range(self.size))
            raise AssertionError(
                "\n".join(f"rank {rank}: {text}" for rank, (ok, text) in enumerate(said) if not ok)
            )
        return [answers[rank][1] for rank in range(self.size)]

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
        self._cleanup.close()

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        if self._workers:
            return
        store = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
        context = multiprocessing.get_context("spawn")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            settings = theirs, store, rank, self.size, self.backend, self.timeout
            process = context.Process(target=_serve, args=settings, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _collect(self, answers: dict[int, tuple[bool, Any]]) -> None:
        deadline = time.monotonic() + self.timeout
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    process = self._workers[rank][0]
                    process.join(_GRACE_SECONDS)
                    answers[rank] = False, f"it ended with exit code {process.exitcode}"
                if not answers[rank][0]:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _serve(pipe: Connection, store: str, rank: int, size: int, backend: str, limit: float) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=limit)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    if backend == "gloo" and not compat.why_no_fp8_gather():
        keep_versions()
        supply_events()
        supply_the_mean()
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                torch.manual_seed(0)
                with warnings.catch_warnings():
                    pipe.send((True, function(*args)))
            except BaseException:  # pytest's failures are no Exceptions
                pipe.send((False, traceback.format_exc()))


class Transfer(NamedTuple):
    """One call of a collective, as this rank saw it."""

    name: str  # "all_reduce", "all_gather" or "send"
    dtype: torch.dtype
    bytes: int  # that this rank put in
    ranks: int  # in the group


@contextlib.contextmanager
def transfers() -> Iterator[list[Transfer]]:
    """List what is given to torch.distributed's all-reduce, all-gather and batched sends."""
    seen: list[Transfer] = []

    def note(name: str, x: torch.Tensor, group: Any) -> None:
        size = x.numel() * x.element_size()
        seen.append(Transfer(name, x.dtype, size, dist.get_world_size(group)))

    def all_reduce(tensor: torch.Tensor, op: Any = None, group: Any = None, **_: Any) -> None:
        note("all_reduce", tensor, group)

    def all_gather(output_tensor: Any, input_tensor: Any, group: Any = None, **_: Any) -> None:
        note("all_gather", input_tensor, group)

    def batch(operations: list[Any]) -> None:
        for operation in operations:
            if operation.op is dist.isend:
                note("send", operation.tensor, operation.group)

    def watched(real: Callable[..., Any], watch: Callable[..., None]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            watch(*args, **kwargs)
            return real(*args, **kwargs)

        return call

    watchers: dict[str, Callable[..., None]] = {
        "all_reduce": all_reduce,
        "all_gather_into_tensor": all_gather,
        "all_gather_single": all_gather,
        "batch_isend_irecv": batch,
    }
    with contextlib.ExitStack() as stack:
        for name, watch in watchers.items():
            if real := getattr(dist, name, None):
                setattr(dist, name, watched(real, watch))
                stack.callback(setattr, dist, name, real)
        yield seen

"""A simulated GPU in a CPU build of torch. docs/simulated-gpu.md describes it."""

from simulated_gpu.counters import Counts, counting, idle, kernel_launches
from simulated_gpu.hooks import activate

__all__ = ["Counts", "activate", "counting", "idle", "kernel_launches"]

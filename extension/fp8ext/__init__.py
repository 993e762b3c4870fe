"""FP8 for PyTorch, with the same bytes on every device and release."""

from importlib.metadata import version as _version

from fp8ext._cast import amax, dequantize, quantize
from fp8ext._paths import cast_path, force_cast_path
from fp8ext._tensor import QuantizedTensor

__version__ = _version("fp8ext")

__all__ = ["QuantizedTensor", "amax", "cast_path", "dequantize", "force_cast_path", "quantize"]

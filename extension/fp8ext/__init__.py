"""FP8 for PyTorch, with the same bytes on every device and release."""

from importlib.metadata import version as _version

from fp8ext._attention import attention
from fp8ext._cast import amax, dequantize, quantize
from fp8ext._convert import convert, invalidate, revert, step
from fp8ext._gemm import force_gemm
from fp8ext._linear import Linear
from fp8ext._load import load_pretrained
from fp8ext._paths import cast_path, force_cast_path
from fp8ext._recipe import Recipe
from fp8ext._ring import sequence_slice
from fp8ext._save import save_pretrained
from fp8ext._stats import LayerStats, Stats, TensorStats, stats
from fp8ext._tensor import QuantizedTensor

__version__ = _version("fp8ext")

__all__ = [
    "LayerStats",
    "Linear",
    "QuantizedTensor",
    "Recipe",
    "Stats",
    "TensorStats",
    "amax",
    "attention",
    "cast_path",
    "convert",
    "dequantize",
    "force_cast_path",
    "force_gemm",
    "invalidate",
    "load_pretrained",
    "quantize",
    "revert",
    "save_pretrained",
    "sequence_slice",
    "stats",
    "step",
]

"""FP8 for PyTorch, with the same bytes on every device and release."""

from importlib.metadata import version as _version

from fp8ext import _pickles, optim
from fp8ext._attention import hf_interface as _hf_interface
from fp8ext._attention.function import attention
from fp8ext._attention.ring import sequence_slice
from fp8ext._gemm.backends import force_gemm
from fp8ext._hf.load import load_pretrained
from fp8ext._hf.save import save_pretrained
from fp8ext._linear.layer import Linear
from fp8ext._model.conversion import convert, invalidate, revert, step
from fp8ext._model.stats import LayerStats, Stats, TensorStats, stats
from fp8ext._native.cast_paths import cast_path, force_cast_path
from fp8ext._quant.casts import amax, dequantize, quantize
from fp8ext._quant.recipe import Recipe
from fp8ext._quant.tensor import QuantizedTensor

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
    "optim",
    "quantize",
    "revert",
    "save_pretrained",
    "sequence_slice",
    "stats",
    "step",
]
_pickles.register({name: globals()[name] for name in __all__ if name != "optim"})
_hf_interface.register()  # for a pickled model, which is not converted again

"""The numerics suite: `pytest --pyargs fp8ext.testing`. Its helpers also serve other tests."""

from fp8ext.testing.inputs import from_bits, mixed_values
from fp8ext.testing.parity import assert_dequantize_matches, assert_quantize_matches, digest
from fp8ext.testing.products import assert_layer_matches

__all__ = [
    "assert_dequantize_matches",
    "assert_layer_matches",
    "assert_quantize_matches",
    "digest",
    "from_bits",
    "mixed_values",
]

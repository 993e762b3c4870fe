"""The numerics suite: `pytest --pyargs fp8ext.testing`. Its helpers also serve other tests."""

from fp8ext.testing.attention import assert_attention_matches
from fp8ext.testing.gemms import assert_layer_matches
from fp8ext.testing.inputs import from_bits, mixed_values
from fp8ext.testing.parity import assert_dequantize_matches, assert_quantize_matches, digest
from fp8ext.testing.ranks import Ranks, Transfer, transfers
from fp8ext.testing.sharding import assert_sharded_matches

__all__ = [
    "Ranks",
    "Transfer",
    "assert_attention_matches",
    "assert_dequantize_matches",
    "assert_layer_matches",
    "assert_quantize_matches",
    "assert_sharded_matches",
    "digest",
    "from_bits",
    "mixed_values",
    "transfers",
]

"""Formats, recipes, `QuantizedTensor` and `quantize`."""

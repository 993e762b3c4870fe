"""FP8 attention and its ring."""

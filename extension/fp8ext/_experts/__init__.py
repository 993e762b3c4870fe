"""Mixtures of experts whose weights are 3-D parameters, as transformers stores them."""

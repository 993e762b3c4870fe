"""Choosing the back end for FP8 GEMMs."""

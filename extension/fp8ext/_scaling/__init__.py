"""Amax histories, scales, cached weights, and the end of a step."""

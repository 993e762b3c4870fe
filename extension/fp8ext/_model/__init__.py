"""Whole models: `convert`, layer selection, `step` and `stats`."""

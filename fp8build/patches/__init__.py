"""Patches: which release needs which, whether they fit, and whether they help."""

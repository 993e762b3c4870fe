"""Patches: which release needs which, whether they apply, and whether they fix their bug."""

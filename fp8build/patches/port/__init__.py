"""Moves a patch onto code that was reformatted or shifted."""

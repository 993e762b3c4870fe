"""From recipes to modules."""

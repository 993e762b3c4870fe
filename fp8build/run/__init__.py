"""One run: from building, through its jobs, to its results."""

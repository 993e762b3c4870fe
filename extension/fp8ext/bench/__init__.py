"""fp8ext beside its peers, in one run: `python -m fp8ext.bench`."""

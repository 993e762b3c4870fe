"""Pull requests: reporting to one, testing one, and answering its comments."""

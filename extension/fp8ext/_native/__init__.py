"""Loading the binding, and what differs between PyTorch releases."""

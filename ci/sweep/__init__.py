"""make sweep: fp8ext on every minor release of PyTorch, three toolkits and three processors."""

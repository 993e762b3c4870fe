"""What goes into EasyBuild's source path: the package's tars and PyTorch's wheels."""

"""What goes into EasyBuild's source path: the package's archives, wheels and conda packages."""

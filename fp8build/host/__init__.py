"""This host: its install prefix, EasyBuild, module tool, compilers and CUDA toolkits."""

"""Builds a PyTorch extension for many PyTorch releases with EasyBuild, and tests it."""

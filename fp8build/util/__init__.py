"""Plumbing that knows nothing of EasyBuild or PyTorch builds."""

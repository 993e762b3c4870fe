"""What a site has: its EasyBuild recipes, toolchains, PyTorch modules and GPU nodes."""

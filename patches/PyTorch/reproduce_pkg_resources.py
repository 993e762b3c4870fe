"""torch.utils.cpp_extension must work where there is no pkg_resources."""

import importlib
import sys

# First, since an old setuptools needs pkg_resources itself.
importlib.import_module("setuptools.command.build_ext")
importlib.import_module("torch")
sys.modules["pkg_resources"] = None  # type: ignore[assignment]

module = importlib.import_module("torch.utils.cpp_extension")
if hasattr(module, "packaging") and module.packaging.version.parse("11.8").minor != 8:
    sys.exit("it cannot compare CUDA versions")

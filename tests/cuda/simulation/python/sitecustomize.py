"""ci/simulated-gpu puts this folder on PYTHONPATH, so that every Python below it has the GPU."""

import importlib.machinery
import importlib.util
import os
import sys

import simulated_gpu

simulated_gpu.activate(os.environ["SIMULATED_GPU_LIBRARY"])

# This file hides any other of its name, such as EasyBuild's.
_later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
_hidden = importlib.machinery.PathFinder.find_spec(__name__, _later)
if _hidden and _hidden.loader and _hidden.origin != __file__:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

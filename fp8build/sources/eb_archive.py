"""Packs a clone as eb does for a `git_config`, so that both get one checksum.

It runs in a process of its own, because EasyBuild's configuration is global.
"""

from __future__ import annotations

import os
import sys

from easybuild.tools.config import init_build_options
from easybuild.tools.filetools import make_archive

if __name__ == "__main__":
    init_build_options()
    folder, name = os.path.split(sys.argv[2])
    make_archive(sys.argv[1], name, folder)

"""conda-forge's CPU builds of torch, for ci/simulated-gpu. As a script, it prints their set-up."""

import functools
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from fp8build.host import conda
from fp8build.util.lock import DirectoryLock
from support import ROOT, new_shell

SPECS = {
    "1.11.0": ["pytorch ==1.11.0 cpu*", "python 3.10.*", "numpy <2"],
    "2.13.0": ["pytorch ==2.13.0 cpu_generic*", "python 3.11.*", "numpy"],
}
PYTEST = "python -m pytest -q -p no:cacheprovider"


class Simulation:
    """One release of torch, and the builds for it. They are kept between runs."""

    def __init__(self, prefix, release):
        self.release, self.folder = release, Path(prefix) / "simulated"
        self.env = self.folder / f"torch-{release}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock():
            tools = ["cmake", "pip", "pytest", "setuptools", "wheel"]
            conda.install(f"PyTorch {release}", SPECS[release] + tools, self.env)

    def _lock(self):
        return DirectoryLock(self.folder / "conda.lock").held(f"PyTorch {self.release}")

    def install_peers(self):
        pip = [self.env / "bin/python", "-m", "pip", "install", "--quiet"]
        with self._lock():
            subprocess.run([*pip, "-r", ROOT / "tests/peers.txt"], check=True, stdout=sys.stderr)

    @functools.cached_property
    def setup(self):
        path, builds = (shlex.quote(str(one)) for one in (self.env / "bin", self.folder / "builds"))
        return f'export PATH={path}:"$PATH" SIMULATED_GPU_DIR={builds} OMP_NUM_THREADS=1'

    def run(self, card, command, *, env="", checkout=ROOT, **options):
        """`card` may start with options of ci/simulated-gpu."""
        tool = shlex.quote(str(checkout / "ci/simulated-gpu"))
        return new_shell(f"{self.setup}\n{env} {tool} {card} {command}", **options)

    def python(self, card, code, **options):
        return self.run(card, f"python -c {shlex.quote(textwrap.dedent(code))}", **options)


if __name__ == "__main__":
    simulation = Simulation(os.path.abspath(sys.argv[1]), "2.13.0")
    simulation.install_peers()
    print(simulation.setup)

"""Measures what one more PyTorch costs to compile for, and a build that has nothing to do.

Run it from the checkout, with fp8build's Python, once the matrix is built.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools, loaded_environment
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks import stacks_of
from fp8build.testing.cell import processor


def main() -> None:
    chosen = os.environ.get("FP8BUILD_PREFIX")
    prefix = Prefix.at(Path(chosen)) if chosen else Prefix.of_site(easybuild.site_config())
    tools = HostTools(prefix, offline=True)
    print(f"{processor()}\n\n| PyTorch | CPU seconds | Peak memory, MB |\n|---|--:|--:|")
    for stack in stacks_of(load_matrix(Path("matrix.toml")), prefix):
        entry = stack.entry
        compiler = [stack.compiler.module] if stack.compiler else []
        modules = [*compiler, stack.test_tools, entry.module, *stack.libraries]
        env = loaded_environment(tools.require(tools.module_tool).program, prefix, modules)
        with tempfile.TemporaryDirectory() as scratch:
            source = shutil.copytree("extension", Path(scratch, "source"))
            options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
            command = [
                "python",
                "-m",
                "pip",
                "install",
                *options,
                f"--prefix={scratch}",
                str(source),
            ]
            child = subprocess.Popen(command, env=env)
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            raise SystemExit(f"pip failed for {entry.id}")
        seconds = usage.ru_utime + usage.ru_stime
        print(f"| {entry.id} | {seconds:.1f} | {usage.ru_maxrss * 1024 / 1e6:.0f} |")

    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fp8build", "build"], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    print(f"\nA build with nothing to do: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main()

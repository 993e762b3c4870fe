"""A toy site: an environment that has a real torch, and a prefix to build toy packages in."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import psutil

from fp8build.util.lock import DirectoryLock
from support import FP8BUILD, fp8build, new_shell, seeded_prefix, toy_matrix, toy_source


class Lab:
    """One prefix for many tests. Each has a package of its own name in it."""

    def __init__(self, folder, built, release):
        """The modules below the packages are built once, and kept between runs."""
        base = built / "test-data" / "lab"
        base.mkdir(parents=True, exist_ok=True)
        self.prefix, self.env = base / "prefix", base / "the lab's env"
        self.entry = f'[[pytorch]]\nfrom = "interpreter"\ninterpreter = "{self.env}/bin/python"\n'
        with DirectoryLock(base / "lock").held("the lab"):
            if not self.prefix.exists():
                release.shell(f'python -m venv "{self.env}"')
                site = release.python("import torch; print(torch.__path__[0] + '/..')").strip()
                (next(self.env.glob("lib/*/site-packages")) / "torch.pth").write_text(site)
                seeded_prefix(self.prefix, built)
            self.project(folder, "base")
            self.run(folder, "build")
        self.prefix = seeded_prefix(folder / "prefix", built)
        shutil.copytree(base / "prefix/modules/all", self.prefix / "modules/all")

    def project(self, folder, name, files=None, rest="", **package):
        toy_source(folder, name, files)
        toy_matrix(folder, f'{self.entry}name = "lab"\n{rest}', name=name, **package)

    def run(self, folder, command, *more, **options):
        arguments = ["--prefix", self.prefix, "--run-dir", folder / "run", "--offline", *more]
        return fp8build(command, *arguments, cwd=folder, **options)

    @contextlib.contextmanager
    def started(self, folder, command, *more, env=None):
        """The command in the background. Its output goes to `folder`/said."""
        arguments = [command, "--prefix", self.prefix, "--run-dir", "run", "--offline", *more]
        with (
            (folder / "said").open("a") as said,
            subprocess.Popen(
                [*FP8BUILD, *arguments],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdout=said,
                stderr=said,
                preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2)],
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def value(self, name, prefix=None):
        setup = fp8build("env", "--prefix", prefix or self.prefix).stdout
        code = f"import {name}; print({name}.VALUE)"
        return new_shell(
            f"{setup}\nmodule load {name}/1.0-PyTorch-1.11.0-lab\npython -c '{code}'"
        ).strip()


def cells(folder):
    return json.loads((folder / "run" / "results.json").read_text())["cells"]


def built(result):
    return [line.split()[1] for line in result.stderr.splitlines() if line.startswith("Building")]


def outcomes(cell):
    return {test["id"].partition("::")[2]: test["outcome"] for test in cell["tests"]}


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process is None or process.poll() is None, "fp8build has ended"
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def gated_tests(folder):
    """Three tests that note each of their runs. The second waits while `folder`/gate exists."""
    return f"""
        import os, pathlib, time
        HOME = pathlib.Path({str(folder)!r})
        def note(name):
            with (HOME / "ran").open("a") as file:
                print(name, file=file)
        def test_first(): note("first")
        def test_gate():
            note("gate")
            (HOME / "pid").write_text(str(os.getpid()))
            while (HOME / "gate").exists(): time.sleep(0.05)
        def test_last():
            note("last")
            assert not (HOME / "broken").exists()
        """


def ran(folder):
    return (folder / "ran").read_text().split() if (folder / "ran").exists() else []


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

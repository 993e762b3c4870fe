"""The modules of the committed matrix, built by the real tool. They are kept between runs."""

import os
from pathlib import Path

import pytest

from fp8build.matrix import load_matrix
from fp8build.prefix import user_folder
from support import ROOT, Release, fp8build

MATRIX = load_matrix(ROOT / "matrix.toml")
PREFIX = Path(os.environ.get("FP8BUILD_PREFIX") or user_folder()).resolve()


@pytest.fixture(autouse=True)
def _own_prefix(tmp_path, monkeypatch):
    """A test that names no prefix gets an empty one, never a site's."""
    monkeypatch.setenv("FP8BUILD_PREFIX", str(tmp_path / "prefix"))


@pytest.fixture(scope="session")
def prefix():
    fp8build("build", "--prefix", PREFIX)
    return PREFIX


def _release(prefix, entry):
    setup = fp8build("env", "--prefix", prefix).stdout
    tools = f"fp8build-tools/1-Python-{entry.python}-host"
    return Release(prefix, setup, str(MATRIX.module_of(entry)), tools)


@pytest.fixture(scope="session", params=MATRIX.entries, ids=lambda entry: entry.id)
def release(prefix, request):
    return _release(prefix, request.param)


@pytest.fixture(scope="session")
def oldest(prefix):
    return _release(prefix, MATRIX.entries[0])


@pytest.fixture(scope="session")
def newest(prefix):
    return _release(prefix, MATRIX.entries[-1])

"""Tars, test files and locks."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from fp8build.matrix.load import load_matrix
from fp8build.sources.locks import CondaLock, PackageLock, ToolchainLock, WheelLock, read_lock
from fp8build.util.errors import BadInput
from support import SAMPLES, toy_matrix, toy_source, write_files

LIBRARY = '[[package.libraries]]\nname = "core"\nsource = "core"\n[[pytorch]]\nfrom = "wheel"\n'
LIBRARY += 'version = "2.14.1"\npython = "3.11"\n'


def checksums(matrix):
    source = load_matrix(matrix).packages[0].source
    return source.tar.sha256, source.libraries["core"].sha256


def test_a_tar_depends_on_content_alone(tmp_path):
    source = toy_source(tmp_path, files={"core/CMakeLists.txt": ""})
    matrix = toy_matrix(tmp_path, LIBRARY)
    package, library = checksums(matrix)
    litter = ["build/x", "toy/__pycache__/a.pyc", "toy.egg-info/b", ".git/c", "env/pyvenv.cfg"]
    write_files(source, dict.fromkeys(litter, "litter"))
    os.utime(source / "setup.py", (0, 0))
    (source / "setup.py").chmod(0o600)
    assert checksums(matrix) == (package, library)

    write_files(source, {"toy/__init__.py": "VALUE = 2"})
    assert checksums(matrix)[0] != package
    assert checksums(matrix)[1] == library


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_is_the_same_source_as_its_folder(tmp_path, kind):
    toy_source(tmp_path, files={"core/CMakeLists.txt": ""})
    wanted = checksums(toy_matrix(tmp_path, LIBRARY))
    archive = shutil.make_archive(str(tmp_path / "toy-1.0"), kind, tmp_path, "src")
    assert checksums(toy_matrix(tmp_path, LIBRARY, source=Path(archive).name)) == wanted


def test_an_archive_stays_inside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "toy.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../setup.py"), io.BytesIO())
    with pytest.raises(BadInput, match="lies outside it"):
        load_matrix(toy_matrix(tmp_path, source="toy.tar"))


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\nversion = "4.2"'},
        {"setup.cfg": "[metadata]\nversion = 4.2"},
        {"PKG-INFO": "Version: 4.2"},
        {"setup.py": "dict(version='9.9')\nsetuptools.setup(name='toy', version='4.2')"},
    ],
)
def test_the_version_is_read_without_running_anything(tmp_path, files):
    toy_source(tmp_path, files={"setup.py": "raise SystemExit", **files})
    assert load_matrix(toy_matrix(tmp_path)).packages[0].source.version == "4.2"


def test_a_version_that_is_computed_must_be_given(tmp_path):
    toy_source(tmp_path, files={"setup.py": "setup(version=compute())"})
    with pytest.raises(BadInput, match=r"package\.version: src does not state"):
        load_matrix(toy_matrix(tmp_path))


def test_a_lock_of_format_1_opens_whole():
    sample = SAMPLES / "lock-1.json"
    assert json.loads(read_lock(WheelLock, sample).text()) == json.loads(sample.read_text())


def test_a_broken_lock_names_file_and_key(tmp_path):
    path = tmp_path / "lock.json"
    path.write_text((SAMPLES / "lock-1.json").read_text().replace('"numpy-', '"../numpy-'))
    with pytest.raises(BadInput, match=r"lock\.json: wheels\.0\.filename"):
        read_lock(WheelLock, path)


@pytest.mark.parametrize(
    ("kind", "model"), [("conda", CondaLock), ("base", ToolchainLock), ("package", PackageLock)]
)
def test_each_other_kind_of_lock_of_format_1_opens_whole(kind, model):
    path = SAMPLES / f"lock-{kind}-1.json"
    assert json.loads(read_lock(model, path).text()) == json.loads(path.read_text())

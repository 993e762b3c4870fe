"""fp8build under Python 3.9, whose syntax and annotations no linter holds in full."""

import subprocess

import tomli

from fp8build.host import conda
from fp8build.util.lock import DirectoryLock
from support import PREFIX, ROOT

IMPORT_ALL = """
import pathlib, pydantic
for file in sorted(pathlib.Path().glob("*/**/*.py")):
    if file.parts[0] in ("fp8build", "extension", "patches"):
        compile(file.read_bytes(), str(file), "exec")
import fp8build.cli.main
models = pydantic.BaseModel.__subclasses__()
for model in models:
    models += model.__subclasses__()
    if model.__module__.startswith("fp8build"):
        model.model_rebuild()
"""


def test_every_module_compiles_and_every_record_can_be_read():
    folder = PREFIX / "test-data/python-3.9"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with DirectoryLock(folder.with_name("conda.lock")).held(folder.name):
        conda.install("Python", ["python=3.9", "pip"], folder)
    needed = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    imported = [name for name in needed if not name.startswith(("easybuild", "py-rattler"))]
    python = folder / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *imported], check=True)
    result = subprocess.run([python, "-Bc", IMPORT_ALL], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

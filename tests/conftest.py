"""The modules of the committed matrix, built by the real tool. They are kept between runs."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from fp8build.host import conda
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import EnvironmentModules, Lmod
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.patches import debian
from fp8build.sources.download import Index
from fp8build.util.files import write_atomically
from fp8build.util.lock import DirectoryLock
from gitea import Gitea
from lab import Lab, is_gone
from simulated import Simulation
from support import PREFIX, ROOT, Release, fp8build

MATRIX = load_matrix(ROOT / "matrix.toml")


def pytest_collection_modifyitems(items):
    """What needs no module comes first, since make test builds them meanwhile."""
    waiting = {item.path for item in items if "prefix" in item.fixturenames}
    items.sort(key=lambda item: item.path in waiting)


@pytest.fixture(autouse=True)
def _own_prefix(tmp_path, monkeypatch):
    """A test that names no prefix gets an empty one, never a site's."""
    monkeypatch.setenv("FP8BUILD_PREFIX", str(tmp_path / "prefix"))
    monkeypatch.setenv("GITHUB_API_URL", "no forge but a test's own")
    for name in ("GITHUB_TOKEN", "GITHUB_ACTIONS", "FP8BUILD_SITE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FP8BUILD_PYTORCH_FILES", "unreachable:{version}/{path}")


@pytest.fixture(scope="session")
def prefix():
    fp8build("build", "--prefix", PREFIX)
    return PREFIX


def _release(prefix, entry):
    setup = fp8build("env", "--prefix", prefix).stdout
    tools = f"fp8build-tools/1-Python-{entry.python}-host"
    return Release(prefix, setup, str(MATRIX.packages[0].module(entry)), tools)


@pytest.fixture(scope="session", params=MATRIX.entries, ids=lambda entry: entry.id)
def release(prefix, request):
    return _release(prefix, request.param)


@pytest.fixture(scope="session")
def oldest(prefix):
    return _release(prefix, MATRIX.entries[0])


@pytest.fixture(scope="session")
def newest(prefix):
    return _release(prefix, MATRIX.entries[-1])


@pytest.fixture(scope="session")
def simulation():
    return Simulation(PREFIX, "2.13.0")


@pytest.fixture(scope="session", params=["2.13.0", "1.11.0"])
def any_simulation(request):
    return Simulation(PREFIX, request.param)


@pytest.fixture(scope="session")
def program():
    """The host's program of that name, or else conda-forge's."""

    def find(name, package=None):
        folder = PREFIX / "test-data" / name
        if not shutil.which(name):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with DirectoryLock(folder.with_name("conda.lock")).held(name):
                conda.install(name, [package or name], folder)
        return Path(shutil.which(name) or folder / "bin" / name)

    return find


@pytest.fixture(scope="session")
def tools():
    """The command of each module tool: the host's, or else conda-forge's."""
    host = HostTools(Prefix.at(PREFIX / "test-data" / "modules"))
    with host.prefix.locked():
        return {type(t).__name__: host.provide(t).program for t in (Lmod(), EnvironmentModules())}


@pytest.fixture(scope="session")
def sources():
    """Debian's archives of PyTorch's source, by release."""
    folder = PREFIX / "test-data"
    return {
        release: next(folder.glob(f"pytorch_{release}*"), None) or debian.fetch(release, folder)
        for release in debian.SUITES
    }


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """The PyTorch folder of the easybuild-easyconfigs package."""
    archive = PREFIX / "test-data" / "easybuild_easyconfigs-5.4.1.tar.gz"
    if not archive.exists():
        index = Index()
        with index.session() as session:
            address = index.files("easybuild-easyconfigs")[archive.name]
            write_atomically(archive, session.get(address, timeout=300).content)
    folder = tmp_path_factory.mktemp("upstream")
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and "/easyconfigs/p/PyTorch/" in member.name:
                (folder / Path(member.name).name).write_bytes(tar.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def lab(tmp_path_factory, prefix, oldest):
    return Lab(tmp_path_factory.mktemp("lab"), prefix, oldest)


@pytest.fixture(scope="module")
def gitea(program, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("gitea"), {**os.environ, "GITEA": str(program("gitea"))}
    try:
        yield Gitea(folder, env)
    finally:
        subprocess.run([ROOT / "ci/forge", "stop", folder], check=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    try:
        subprocess.run([ROOT / "ci/slurm", "start", folder], check=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
            yield
    finally:
        subprocess.run([ROOT / "ci/slurm", "stop", folder], check=True)
        assert all(is_gone(file.read_text()) for file in folder.glob("*.started"))

"""Sources in real git repositories and at addresses on loopback: their locks and recipes."""

import shutil
import subprocess
import sys

import pytest

from fp8build.build import fetch
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes.generate import package_recipe
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.run.plan import Plan
from fp8build.sources.locks import SourceLock, read_lock
from fp8build.util.errors import BadInput, Failed, Unavailable
from fp8build.util.files import sha256
from repositories import LOGIN, PASSWORD, commit, git, served, with_submodule
from support import SAMPLES, WHEEL_ENTRY, content_of, several_packages, toy_matrix, toy_source

EB_FETCHES = """
import ast, sys
from easybuild.tools import config, filetools
config.init_build_options()
filetools.get_source_tarball_from_git("by-eb.tar", sys.argv[1], ast.literal_eval(sys.argv[2]))
"""


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.setattr(Stack, "python_program", lambda *_: sys.executable)


def locked(folder, source=None, *, offline=False, **keys):
    """The stack of the source, or of the last package of a matrix that is there already."""
    path = toy_matrix(folder, source=source, **keys) if source else folder / "matrix.toml"
    prefix = Prefix.at(folder / "prefix")
    stack = stacks_of(load_matrix(path), prefix)[-1]
    stack.lock(HostTools(prefix, offline=offline))
    return stack


def fetched(stack, folder, *, offline=False):
    prefix = Prefix.at(folder / "prefix")
    fetch.fetch_sources(stack, [package_recipe(stack)], prefix, offline)
    return stack.fetched_files(prefix)


def source_in_recipe(stack):
    exec(package_recipe(stack).text, keys := {"SYSTEM": None})
    options = keys["exts_list"][-1][2]
    return options["sources"][0], options["checksums"][0]


def test_the_lock_pins_the_commits_and_eb_makes_the_same_archive(tmp_path):
    source = with_submodule(tmp_path)
    stack = locked(tmp_path, "git+src@v1.0")
    lock, vendor = stack.source.lock, git(tmp_path / "vendor", "rev-parse", "HEAD")
    assert str(stack.module) == "toy/1.0-PyTorch-2.14.1-whl"
    assert (lock.commit, lock.submodules) == (
        git(source, "rev-parse", "HEAD"),
        {"toy/vendor": vendor},
    )

    named, checksum = source_in_recipe(stack)
    config = named["git_config"]
    subprocess.run([sys.executable, "-c", EB_FETCHES, tmp_path, repr(config)], check=True)
    assert checksum == {named["filename"]: sha256(tmp_path / "by-eb.tar")}

    shutil.rmtree(source)
    stack = locked(tmp_path, offline=True)
    assert b"NUMBER" in fetched(stack, tmp_path, offline=True)["toy/vendor/__init__.py"].content
    assert stack.source.check_origin() is None  # a server that is out of reach stops nothing


def test_a_moved_tag_is_noticed_and_the_lock_holds(tmp_path):
    source = with_submodule(tmp_path)
    first = locked(tmp_path, "git+src@v1.0").source.lock.commit
    assert locked(tmp_path).source.check_origin() is None
    second = commit(source, {"toy/__init__.py": "VALUE = 2\n"}, tag="v1.0")
    with pytest.raises(Failed, match=f"tag v1.0 .* moved from {first[:12]} to {second[:12]}"):
        locked(tmp_path).source.check_origin()

    shutil.rmtree(tmp_path / "prefix/sources")
    assert fetched(locked(tmp_path), tmp_path)["toy/__init__.py"].content == b"VALUE = 1\n"
    assert locked(tmp_path, "git+src@main", version="1.0").source.lock.commit == second
    assert locked(tmp_path, "git+src@v1.0").source.lock.commit == first
    for lock in tmp_path.glob("prefix/fp8build/locks/toy-1.0-source-*.json"):
        assert str(tmp_path) not in lock.read_text()  # it holds in any checkout
        lock.unlink()
    assert fetched(locked(tmp_path), tmp_path)["toy/__init__.py"].content == b"VALUE = 2\n"


@pytest.mark.parametrize("ref", ["@main", ""])
def test_a_moved_branch_gives_a_warning(tmp_path, ref):
    commit(source := toy_source(tmp_path))
    locked(tmp_path, f"git+src{ref}", version="1.0")
    commit(source)
    assert "has moved" in locked(tmp_path).source.check_origin()


def test_a_repository_s_login_is_used_and_kept_nowhere(tmp_path, monkeypatch):
    with_submodule(tmp_path / "work")
    for name in ("src", "vendor"):
        git(tmp_path, "clone", "--bare", f"work/{name}", bare := f"server/{name}")
        git(tmp_path / bare, "update-server-info")
    monkeypatch.setenv("HOME", str(tmp_path / "prefix"))
    (tmp_path / "prefix").mkdir()
    (tmp_path / "prefix/.gitconfig").write_text("[credential]\nhelper = store\n")
    with served(tmp_path / "server") as host:
        with pytest.raises(Unavailable, match="git cannot fetch") as caught:
            locked(tmp_path, f"git+http://ada:wrong-horse@{host}/src@v1.0")
        stack = locked(tmp_path, f"git+http://{LOGIN}@{host}/src@v1.0")
    assert source_in_recipe(stack)[0]["git_config"]["url"] == f"http://{host}"
    assert list(stack.source.lock.submodules) == ["toy/vendor"]
    texts = [package_recipe(stack).text, str(caught.value), repr(stack.package.source)]
    assert "horse" not in str([*texts, *content_of(tmp_path / "prefix").values()])
    assert PASSWORD in Plan("run", None, stack.matrix).secrets()


def test_an_archive_s_checksum_is_pinned_and_its_login_kept_nowhere(tmp_path):
    def pack():
        shutil.make_archive(tmp_path / "server/toy-1.0", "gztar", tmp_path, "src")
        return sha256(tmp_path / "server/toy-1.0.tar.gz")

    toy_source(tmp_path)
    checksum = pack()
    with served(tmp_path / "server") as host:
        address = f"http://{LOGIN}@{host}/toy-1.0.tar.gz?ref=a&private_token=my-horse"
        stack = locked(tmp_path, address)
        named, checksums = source_in_recipe(stack)
        assert checksums == {named.pop("filename"): checksum}
        assert named == {
            "source_urls": [f"http://{host}"],
            "download_filename": "toy-1.0.tar.gz?ref=a",
        }
        assert "horse" not in str(content_of(tmp_path / "prefix"))

        toy_source(tmp_path, files={"new.py": ""})
        pack()
        shutil.rmtree(tmp_path / "prefix/sources")
        with pytest.raises(Failed, match="does not give the checksum in its lock"):
            fetched(stack, tmp_path)
        with pytest.raises(Failed, match="gives the checksum"):
            locked(tmp_path, f"{address}#sha256={checksum}")
        with pytest.raises(Unavailable, match=r"toy-2\.0\.zip cannot be downloaded: .* 401"):
            locked(tmp_path, f"http://{host}/toy-2.0.zip")


def test_a_tag_that_is_missing_or_not_the_version_is_refused(tmp_path):
    commit(toy_source(tmp_path), tag="v1.1")
    with pytest.raises(Failed, match=r"has no tag, branch or commit v2.0"):
        locked(tmp_path, "git+src@v2.0")
    with pytest.raises(Failed, match=r"The source is version 1.0"):
        fetched(locked(tmp_path, "git+src@v1.1"), tmp_path)


def test_a_fetched_source_gets_no_copy_of_another_package(tmp_path):
    toy_source(tmp_path / "ops", "ops")
    setup = "from setuptools import setup\nsetup(name='b', version='1.0', install_requires=['ops'])"
    commit(toy_source(tmp_path, "b", {"setup.py": setup}), tag="1.0")
    several_packages(tmp_path, {"ops": {}, "b": {"source": "git+src@1.0"}}, WHEEL_ENTRY)
    with pytest.raises(BadInput, match=r'Write requires = \["ops"\]'):
        locked(tmp_path)
    several_packages(tmp_path, {"ops": {}, "b": {"source": "git+src@1.0", "requires": "ops"}})
    assert locked(tmp_path).package_lock.wheels == ()


@pytest.mark.parametrize(
    ("source", "public", "version"),
    [
        (" git+https://host/a/b.git@v1.2 ", "git+https://host/a/b.git@v1.2", "1.2"),
        ("git+https://t0ken@host/b/@release/2.0rc1", "git+https://host/b@release/2.0rc1", "2.0rc1"),
        ("git+ssh://git@host:22/a/b.git@b-3.1", "git+ssh://git@host:22/a/b.git@b-3.1", "3.1"),
        ("git+git@host:a/b.git@v4", "git+git@host:a/b.git@v4", "4"),
        ("https://u:p@host/tags/v1.2.3.tar.gz", "https://host/tags/v1.2.3.tar.gz", "1.2.3"),
        ("https://h/b-1.0.zip?authkey=a&pwd=b&x=Ab3dE5fG7hI9", "https://h/b-1.0.zip", "1.0"),
        ("https://h/b-1.0.zip?sha=3f1c55d0e8b4", "https://h/b-1.0.zip?sha=3f1c55d0e8b4", "1.0"),
        ("https://host/b_2-0.5.zip?X-Amz-Signature=1", "https://host/b_2-0.5.zip", "0.5"),
    ],
)
def test_an_address_is_read_without_a_download(tmp_path, source, public, version):
    (package,) = load_matrix(toy_matrix(tmp_path, source=source)).packages
    assert (str(package.source.origin), package.source.version) == (public, version)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://u:horse@host/a/b.git", 'write "git+ADDRESS@TAG"'),
        ("git+https://u:horse@host/b.git@main", "does not name its version"),
        ("git+https://u:my/horse@host/b.git@v1", "write / as %2F"),
        ("git+https://u:123/horse@host/b.git@v1", "write / as %2F"),
        ("https://u:123/horse@host/b-1.0.zip", "write / as %2F"),
        ("git+u:horse@host/b.git", "not an address"),
        ("git+https://u:my#horse@host/b.git@v1", "# as %23"),
        ("git+https://host/$(reboot).git@v1", "not a repository's address"),
        ("git+https://host/b.git@--upload-pack=x", "not a repository's address"),
        ("git+https://host", "not a repository's address"),
        ("git+https://host/b.git@v1#subdirectory=x", "built from its top"),
        ("https://host/b-1.0.zip#md5=1", "only #sha256"),
        ("ftp://u:horse@host/b-1.0.zip", "cannot fetch this kind of address"),
    ],
)
def test_a_mistake_is_named_and_no_password_shown(tmp_path, source, cause):
    with pytest.raises(BadInput) as caught:
        load_matrix(toy_matrix(tmp_path, source=source))
    assert cause in str(caught.value)
    assert "horse" not in str(caught.value)


def test_a_source_lock_of_format_1_opens_whole():
    sample = SAMPLES / "lock-source-1.json"
    assert read_lock(SourceLock, sample).text() == sample.read_text()

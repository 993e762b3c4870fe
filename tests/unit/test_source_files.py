"""Which files of a folder or an archive are the source."""

import io
import stat
import subprocess
import tarfile
import zipfile

import pytest

from fp8build.matrix.load import load_matrix
from fp8build.sources.tree import read_folder
from fp8build.util.errors import BadInput
from support import toy_matrix, toy_source, write_files

TOY = {"setup.py", "toy/__init__.py", "tests/test_toy.py"}


def git(folder, *arguments):
    settings = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, capture_output=True)


def commit(folder, files):
    git(write_files(folder, files), "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "a")


def more_than_the_toy(folder, **package):
    return set(load_matrix(toy_matrix(folder, **package)).packages[0].source.files) - TOY


def test_in_a_checkout_git_says_what_belongs(tmp_path):
    source = toy_source(tmp_path / "repo")
    commit(tmp_path / "vendor", {"lib.c": "", ".gitignore": "key.pem"})
    tracked = ["toy/libvendor.so", "toy/_ops.so", "toy/.defaults.json", "build/tool.py", ".data"]
    write_files(source, dict.fromkeys([*tracked, ".clang-format"], ""))
    commit(source.parent, {".gitignore": "account.json\nruns/"})
    git(source, "submodule", "add", tmp_path / "vendor")
    local = ["account.json", "runs/a.pt", "vendor/key.pem", ".env", "toy/a.pyc", "build/a.o"]
    write_files(source, dict.fromkeys([*local, "toy/new.py"], ""))
    (source / "runs/dead").symlink_to("nowhere")
    vendor = ["vendor/lib.c", "vendor/.gitignore"]
    assert more_than_the_toy(source.parent) == {*tracked, *vendor, "toy/new.py"}


def test_neither_a_tracked_neighbour_nor_a_link_brings_in_what_is_kept_out(tmp_path):
    source = toy_source(tmp_path)
    commit(source, {"build/.gitkeep": "", "keys/README": "", ".gitignore": "account.json"})
    write_files(source, dict.fromkeys(["build/a.txt", "keys/a.pem", "account.json"], ""))
    (source / "keys").chmod(0o700)
    assert more_than_the_toy(tmp_path) == {"build/.gitkeep", "keys/README"}
    (source / "toy/auth.json").symlink_to("../account.json")
    with pytest.raises(BadInput, match=r"account\.json, which is kept out"):
        read_folder(source)


def test_a_folder_that_its_checkout_ignores_is_whole(tmp_path):
    commit(tmp_path, {".gitignore": "src/"})
    toy_source(tmp_path)
    assert set(read_folder(tmp_path / "src")) == TOY


def test_outside_a_checkout_leftovers_and_private_files_stay_out(tmp_path, capsys):
    kept = ["toy/libvendor.so", "toy/.defaults.json", "tests/.data/a", ".pytest.ini", ".named"]
    others = [
        ".env",
        "toy/.env",
        ".mine",
        "credentials.json",
        "toy/c.cpython-311-x86_64-linux-gnu.so",
        "keys/a",
    ]
    source = toy_source(tmp_path, files=dict.fromkeys([*kept, *others, "account.json"], ""))
    write_files(source, {"MANIFEST.in": "include .named\nexclude .env"})
    (source / "account.json").chmod(0o600)
    (source / "keys").chmod(0o700)
    (source / "linked.json").symlink_to("account.json")
    assert more_than_the_toy(tmp_path) == {*kept, "MANIFEST.in"}
    assert "account.json" in capsys.readouterr().err

    (source / "toy/.defaults.json").chmod(0o600)
    with pytest.raises(BadInput, match=r"(?s)only its owner may read .*defaults\.json.*chmod"):
        more_than_the_toy(tmp_path)


def test_a_private_umask_hides_nothing(tmp_path):
    for path in toy_source(tmp_path).rglob("*"):
        path.chmod(path.stat().st_mode & 0o700)
    assert set(read_folder(tmp_path / "src")) == TOY


def test_an_edit_after_the_start_is_never_mixed_in(tmp_path):
    files = read_folder(write_files(tmp_path, {"small": "1", "large": "1" * 2**21}))
    write_files(tmp_path, {"small": "2", "large": "2"})
    assert files["small"].content == b"1"
    with pytest.raises(BadInput, match="large has changed"):
        list(files["large"].blocks())


def archive_with(folder, kind, links):
    files = {"setup.py": b"setup(version='1.0')", "common/test_a.py": b"assert 0"}
    if kind == "zip":
        with zipfile.ZipFile(folder / kind, "w") as archive:
            for name, content in {**files, **links}.items():
                info = zipfile.ZipInfo(f"top/{name}")
                info.external_attr = (stat.S_IFLNK if name in links else stat.S_IFREG) << 16
                archive.writestr(info, content)
    else:
        with tarfile.open(folder / kind, "w") as archive:
            for name, target in links.items():
                info = tarfile.TarInfo(f"top/{name}")
                info.type = tarfile.LNKTYPE if target.startswith("top/") else tarfile.SYMTYPE
                info.linkname = target
                archive.addfile(info)
            for name, content in files.items():
                info = tarfile.TarInfo(f"top/{name}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return toy_matrix(folder, source=kind)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_holds_what_its_links_lead_to(tmp_path, kind):
    links = {"tests/shared": "../common", "tests/b.py": "shared/../common/test_a.py"}
    links["c.py"] = "top/common/test_a.py" if kind == "tar" else "tests/b.py"
    files = load_matrix(archive_with(tmp_path, kind, links)).packages[0].source.files
    found = {name for name, file in files.items() if file.content == b"assert 0"}
    assert found == {"common/test_a.py", "tests/shared/test_a.py", "tests/b.py", "c.py"}


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize(
    ("links", "said"),
    [
        ({"a": "gone"}, "top/a, a link to gone, which leads to no file"),
        ({"a": "b", "b": "a"}, "leads in a circle"),
        ({"common/a": ".."}, "a link to a folder that contains it"),
        ({"x/a": "../y", "y/b": "../x"}, "a link to a folder that contains it"),
        ({"a": "../../b"}, "lies outside it"),
        ({"a": "/b"}, "lies outside it"),
        ({"common": "b"}, "common"),
    ],
)
def test_a_link_that_cannot_be_followed_is_an_error(tmp_path, kind, links, said):
    with pytest.raises(BadInput, match=f"package.source: .*{kind} holds .*{said}"):
        load_matrix(archive_with(tmp_path, kind, links))

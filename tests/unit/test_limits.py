"""Each file that is read has a limit, and a source's size does not show in the memory used."""

import gzip
import tarfile
import tracemalloc
import zipfile

import pytest

from fp8build.matrix.load import load_matrix
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.patches.snapshot import open_source
from fp8build.sources.diff import read_patch
from fp8build.sources.locks import WheelLock, read_lock
from fp8build.sources.tree import tree_checksum, write_tree
from fp8build.util.errors import BadInput
from support import toy_matrix, toy_source, write_files

MIB = 2**20


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
    return path


def bomb(path, start=b"", mebibytes=2048):
    path.write_bytes(gzip.compress(start) + gzip.compress(bytes(MIB)) * mebibytes)
    return path


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def test_a_patch_is_not_unpacked_past_its_limit(tmp_path):
    with pytest.raises(BadInput, match=r"a\.patch\.gz, once unpacked, .* limit of 16 MiB"):
        read_patch(bomb(tmp_path / "a.patch.gz"))
    with pytest.raises(BadInput, match=r"b\.patch is larger than the limit of 16 MiB"):
        read_patch(sparse(tmp_path / "b.patch", 3072 * MIB))


def test_a_checkpoint_in_the_source_is_named(tmp_path):
    sparse(toy_source(tmp_path) / "runs/last.ckpt", 3072 * MIB)
    assert (
        load_matrix(toy_matrix(tmp_path)).packages[0].source.files["runs/last.ckpt"].size
        == 3072 * MIB
    )
    sparse(tmp_path / "src/runs/best.ckpt", 4000 * MIB)
    with pytest.raises(BadInput, match=r"(?s)limit of 4 GiB.*runs/best\.ckpt"):
        load_matrix(tmp_path / "matrix.toml")


@pytest.mark.parametrize(
    ("start", "said"),
    [
        (header("toy/weights", 5000 * MIB), "limit of 4 GiB.*toy/weights"),
        (header("name", 2000 * MIB, tarfile.GNUTYPE_LONGNAME), "a header .* limit of 4 MiB"),
    ],
    ids=["file", "header"],
)
def test_an_archive_is_not_unpacked_past_its_limit(tmp_path, start, said):
    bomb(tmp_path / "toy.tar.gz", start, 8)
    with pytest.raises(BadInput, match=rf"(?s)toy\.tar\.gz.*{said}"):
        load_matrix(toy_matrix(tmp_path, source="toy.tar.gz"))


def test_a_file_to_patch_has_a_limit(tmp_path):
    archive = bomb(tmp_path / "torch.tar.gz", header("a.c", 2000 * MIB), 8)
    with pytest.raises(BadInput, match=r"torch\.tar\.gz: a\.c is larger than the limit of 64 MiB"):
        open_source(archive).read(["a.c"])


@pytest.mark.parametrize("name", ["lock.json", "a.eb", "checksums.json"])
def test_locks_and_easyconfigs_have_limits(tmp_path, name):
    def read():
        if name == "lock.json":
            return read_lock(WheelLock, tmp_path / name)
        return read_easyconfigs([tmp_path / "a.eb"])

    sparse(tmp_path / name, 3072 * MIB)
    with pytest.raises(BadInput, match=f"{name} is larger than the limit of 4 MiB"):
        read()
    if name.endswith(".json"):
        write_files(tmp_path, {name: "[" * 100_000})
        with pytest.raises(BadInput, match=f"{name}: it is nested deeper than the limit"):
            read()


def peak_memory(folder, kind, mebibytes):
    """The most that Python allocates to read, pack and copy a source of this size."""
    source = toy_source(folder)
    sparse(source / "large.bin", mebibytes * MIB // 2)
    for number in range(mebibytes):
        sparse(source / f"small/{number}.bin", MIB // 2)
    files = {path.relative_to(folder): path for path in source.rglob("*.*")}
    if kind == "zip":
        with zipfile.ZipFile(folder / kind, "w") as archive:
            for name, path in files.items():
                archive.write(path, name)
    elif kind == "tar.gz":
        with tarfile.open(folder / kind, "w:gz", compresslevel=1) as archive:
            archive.add(source, "src")
    matrix = toy_matrix(folder, source=kind)
    tracemalloc.start()
    try:
        loaded = load_matrix(matrix).packages[0].source
        loaded.tar.write(folder / "out")
        write_tree(loaded.files, folder / "out")
        tree_checksum(loaded.files)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["src", "tar.gz", "zip"])
def test_ten_times_the_source_takes_no_more_memory(tmp_path, kind):
    small, large = (peak_memory(tmp_path / str(size), kind, size) for size in (4, 40))
    assert large <= 1.5 * small


def test_a_zip_that_cannot_be_streamed_has_a_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "toy.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("toy/weights", bytes(9 * 2**20))
    with pytest.raises(BadInput, match=r"toy/weights.* 8 MiB"):
        load_matrix(toy_matrix(tmp_path, source="toy.zip"))

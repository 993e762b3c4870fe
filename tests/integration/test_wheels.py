"""Locking and downloading wheels with the real pip. The index is a folder with a mock torch."""

import hashlib
import os
import sys
import zipfile
from pathlib import Path

import pytest

from fp8build.sources import wheels
from fp8build.util.errors import Failed, Unavailable


def make_wheel(folder, name, version, files, requires="", platform="any"):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-{platform}.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        files = {f"{info}/METADATA": metadata, f"{info}/WHEEL": "Wheel-Version: 1.0\n", **files}
        for path, content in files.items():
            wheel.writestr(path, content)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    torch = {
        "torch/__init__.py": "",
        "torch/version.py": "cuda: Optional[str] = '11.7'\n",
        "torch/lib/libtorch_python.so": b"\0sm_\0sm_70 sm_80 compute_80\0",
        "torch/share/cmake/Torch/TorchConfig.cmake": "CXX_STANDARD 14",
    }
    make_wheel(
        folder,
        "torch",
        "1.13.1",
        torch,
        "".join(
            f'Requires-Dist: {name}; platform_machine == "{arch}"\n'
            for name, arch in (("runtime", "x86_64"), ("for_arm", "aarch64"))
        ),
    )
    for arch in ("x86_64", "aarch64"):
        make_wheel(folder, "for_arm", "1.0", {}, platform=f"manylinux_2_28_{arch}")
    make_wheel(folder, "runtime", "1.0", {})
    for version in ("1.26.0", "2.0.0"):
        make_wheel(folder, "numpy", version, {"numpy/__init__.py": ""})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_NO_INDEX", "1")
        patch.setenv("PIP_FIND_LINKS", str(folder))
        yield folder


@pytest.fixture(scope="module")
def lock(index, tmp_path_factory):
    python = wheels.TargetPython(Path(sys.executable), "x86_64")
    return wheels.resolve("1.13.1", python, tmp_path_factory.mktemp("sources"))


def test_wheels_and_their_markers_follow_the_node_s_processor(index, tmp_path):
    python = wheels.TargetPython(Path(sys.executable), "aarch64")
    names = [wheel.filename for wheel in wheels.resolve("1.13.1", python, tmp_path).wheels]
    assert names[0] == "for_arm-1.0-py3-none-manylinux_2_28_aarch64.whl"
    assert [name.partition("-")[0] for name in names[1:]] == ["numpy", "torch"]


def test_a_lock_holds_what_torch_needs_and_is(lock, index):
    found = [(wheel.name, wheel.version, wheel.imports) for wheel in lock.wheels]
    assert found == [
        ("numpy", "1.26.0", "numpy"),
        ("runtime", "1.0", None),
        ("torch", "1.13.1", "torch"),
    ]
    content = (index / lock.wheels[2].filename).read_bytes()
    assert lock.wheels[2].sha256 == hashlib.sha256(content).hexdigest()
    assert (lock.torch.cuda, lock.torch.cxx_standard) == ("11.7", 14)
    assert lock.torch.architectures == ("sm_70", "sm_80", "compute_80")
    assert str(index) not in lock.text()


def test_fetch_then_offline_then_one_changed_byte(lock, tmp_path):
    with pytest.raises(Unavailable, match=r"lacks numpy-1\.26\.0-py3-none-any\.whl and 2 more"):
        wheels.fetch(lock.wheels, "3.10", tmp_path, offline=True)
    wheels.fetch(lock.wheels, "3.10", tmp_path, offline=False)
    wheels.fetch(lock.wheels, "3.10", tmp_path, offline=True)
    assert sorted(os.listdir(tmp_path)) == [wheel.filename for wheel in lock.wheels]
    path = tmp_path / lock.wheels[1].filename
    path.write_bytes(b"X" + path.read_bytes()[1:])
    with pytest.raises(Failed, match=f"{path.name} does not have the checksum"):
        wheels.fetch(lock.wheels, "3.10", tmp_path, offline=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sha256": "0" * 64}, Failed, "does not have the checksum"),
        ({"filename": "numpy-9.0-py3-none-any.whl"}, Unavailable, "could not download numpy-9.0"),
    ],
)
def test_a_download_that_goes_wrong_leaves_nothing(lock, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        wheels.fetch([lock.wheels[0].model_copy(update=change)], "3.10", tmp_path, offline=False)
    assert os.listdir(tmp_path) == []

"""The cuBLASLt back end against a test double, and the search for the real library."""

import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
AS_HOPPER = """
    import warnings, torch, fp8ext
    fp8ext._cublaslt.capability = lambda device: {capability}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scaling in ("current", "rowwise", "rowwise"):
            layer = fp8ext.Linear(32, 32, recipe=fp8ext.Recipe(scaling))
            layer(torch.ones(4, 32)).sum().backward()
            print(fp8ext.stats(layer).layers[0].backend, end=" ")
    print(*(warning.message for warning in caught), sep="|")
    """


@pytest.fixture(scope="module")
def double(newest, tmp_path_factory):
    library = tmp_path_factory.mktemp("double") / "libdouble.so"
    folders = (
        '"$EBROOTPYTORCH"/lib/*/site-packages/nvidia/cu13/include "$CUDA_HOME"/{,targets/*/}include'
    )
    includes = f'$(printf -- "-isystem %s " {folders})'
    newest.shell(
        f"g++ -std=c++17 -O2 -shared -fPIC {includes} {HERE}/cublaslt_double.cpp -o {library}"
    )
    return library


def test_the_suite_s_layers_pass_on_the_double(release, double, tmp_path):
    files = " ".join(f"fp8ext.testing.test_{name}" for name in ("linear", "training", "compile"))
    chosen = "not (cuda or cpu-bfloat16 or avx or portable or refused or casts or delayed-True)"
    output = release.shell(
        f"PYTHONPATH+=:{HERE} FP8EXT_CUBLASLT={double} "
        f"python -B -m pytest -q -p as_hopper -p no:cacheprovider --pyargs {files} -k '{chosen}'",
        tools=True,
        cwd=tmp_path,
    )
    assert int(re.search(r"(\d+) passed", output)[1]) > 90


@pytest.mark.parametrize(
    ("capability", "version", "backends", "warning"),
    [
        ((9, 0), 130000, "cublaslt cublaslt cublaslt", ""),
        ((9, 0), 120400, "cublaslt float32 float32", "row or block scales (CUDA 12.9)"),
        ((9, 0), 110700, "float32 float32 float32", "not a cuBLASLt of CUDA 11.8 or newer"),
        ((8, 9), 111103, "float32 float32 float32", "needs the cuBLASLt of CUDA 12.1"),
        ((8, 0), 130000, "float32 float32 float32", ""),
    ],
)
def test_a_fallback_on_fp8_cores_warns_once(oldest, double, capability, version, backends, warning):
    settings = (
        f"import os; os.environ.update(FP8EXT_CUBLASLT='{double}', DOUBLE_VERSION='{version}')"
    )
    output = oldest.python(f"\n    {settings}" + AS_HOPPER.format(capability=capability)).strip()
    assert output.startswith(backends)
    assert warning in output
    assert output.count("fp8ext is not using") == bool(warning)


def test_the_real_library_is_found_under_site_packages(oldest, newest):
    """PyTorch 1.11 has no FP8 cuBLASLt of its own, and no loader path leads to this one."""
    site = newest.shell('echo "$EBROOTPYTORCH"/lib/*/site-packages').strip()
    code = f"import sys, fp8ext; sys.path.append('{site}'); print(fp8ext._cublaslt._version())"
    assert int(oldest.python(code)) >= 130000

"""The kernels' own .cu files on an emulator (a mock of CUDA), under the sanitizers."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = HERE.parent.parent / "extension" / "kernels"
FLAGS = [
    *("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *(f"-I{folder}" for folder in (HERE / "emulator", KERNELS, KERNELS / "include")),
]
BARRIERS = [
    f"{path.relative_to(KERNELS)}:{number}"
    for path in sorted(KERNELS.glob("cuda/*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if "__syncthreads()" in line
]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulator")
    sources = [*sorted(KERNELS.glob("cuda/*.cu"), reverse=True), *HERE.glob("compare*.cpp")]
    sources += [KERNELS / "common/api.cpp", KERNELS / "cpu/isa/portable.cpp"]
    sources += KERNELS.glob("cpu/*.cpp")
    sources += [*HERE.glob("emulator/*.cpp"), HERE / "bare_runtime.cpp"]
    objects = [folder / f"{number}.o" for number in range(len(sources))]

    def compile_one(source, output):
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-c", source, "-o", output], check=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_one, sources, objects))
    subprocess.run(["g++", *FLAGS, *objects, "-o", folder / "compare"], check=True)
    env = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    return lambda *arguments: subprocess.run(
        [folder / "compare", *arguments], env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("path", ["integer", "hardware"])
def test_the_cuda_kernels_give_the_cpu_s_bytes(compare, path, order):
    result = compare(path, order)
    assert result.returncode == 0, result.stdout + result.stderr
    compared = {"dequantize", "histories", "linear", "quantize", "rescale", "transpose"}
    compared |= {"groups"}
    assert set(result.stdout.split()) == compared | {"activation", "adamw", "norm", "operand"}


@pytest.mark.parametrize("barrier", BARRIERS)
def test_the_emulator_notices_a_missing_barrier(compare, barrier):
    results = (compare("integer", order, KERNELS / barrier) for order in ("forward", "reverse"))
    assert any(r.stdout.startswith("wrong: ") or "not reached by all" in r.stderr for r in results)

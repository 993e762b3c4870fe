"""Which GEMM each card and each cuBLASLt gets, and the search for the real library."""

import json
from pathlib import Path

import pytest

from support import ROOT

HERE = Path(__file__).parent
EACH_RECIPE = """
    import json, warnings, simulated_gpu, torch, fp8ext
    from fp8ext.testing import assert_layer_matches
    from fp8ext.testing.models import batch

    def backend(scaling, dtype):
        layer = fp8ext.Linear(150, 40, recipe=fp8ext.Recipe(scaling)).to("cuda", dtype)
        assert_layer_matches(layer, *(batch([20, n], "cuda", n, dtype) for n in (150, 40)))
        return fp8ext.stats(layer).layers[0].backend

    def backends():
        for scaling in ("current", "rowwise", "blockwise"):
            backend(scaling, torch.float32)
            assert backend(scaling, torch.float16) == (found := backend(scaling, torch.bfloat16))
            yield found

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = list(backends())
        with simulated_gpu.counting() as again:
            list(backends())
    print(json.dumps([" ".join(first), [str(one.message) for one in caught], again.heuristics]))
    """
DECODED = "bfloat16 bfloat16 bfloat16"
NO_BLOCKS = "cublaslt cublaslt bfloat16"


@pytest.mark.parametrize(
    ("card", "library", "backends", "warning"),
    [
        ("h100", "VERSION=130000", "cublaslt cublaslt cublaslt", None),
        ("h100", "VERSION=120400", NO_BLOCKS, "they need the cuBLASLt of CUDA 12.9"),
        ("h100", "VERSION=110700", DECODED, "not a cuBLASLt of CUDA 11.8 or newer"),
        ("h100", "MAX_K=0", DECODED, "has no kernel for the shape and type of a layer"),
        ("l40s", "VERSION=130000", NO_BLOCKS, "only on capability 9.0, and this GPU has 8.9"),
        ("l40s", "VERSION=111103", DECODED, "needs the cuBLASLt of CUDA 12.1"),
        ("b200", "VERSION=130000", NO_BLOCKS, "only on capability 9.0, and this GPU has 10.0"),
        ("a100", "VERSION=130000", DECODED, None),
    ],
)
def test_a_fallback_gives_its_true_reason_once(simulation, card, library, backends, warning):
    output = simulation.python(card, EACH_RECIPE, env=f"SIMULATED_CUBLASLT_{library}")
    found, warnings, questions_asked_again = json.loads(output)
    assert (found, questions_asked_again) == (backends, 0)
    assert [warning in one for one in warnings] == ([True] if warning else [])


def test_an_h100_that_is_forced_does_what_an_a100_does(simulation):
    code = """
        import contextlib, simulated_gpu, torch, fp8ext
        from fp8ext.testing import digest
        from fp8ext.testing.models import batch, mlp
        from fp8ext.bench.layers import _as_a100

        for scaling in ("current", "delayed", "rowwise", "blockwise"):
            model, x = mlp(scaling, "cuda").bfloat16(), batch([200, 32], "cuda").bfloat16()
            with {}, simulated_gpu.counting() as counts:
                model(x).sum().backward()
            print(counts, digest(*(one.grad for one in model.parameters())))
        print(sorted(simulated_gpu.kernel_launches().items()))
        """
    plain = code.format("contextlib.nullcontext()")
    on_a100 = simulation.python("a100", plain)
    assert "gemms=0" in on_a100
    assert simulation.python("h100", code.format("_as_a100()")) == on_a100
    forced = "FP8EXT_GEMM=bfloat16 FP8EXT_CAST=integer"
    assert simulation.python("h100", plain, env=forced) == on_a100


def test_our_declarations_agree_with_nvidia_s_header(newest):
    folders = (
        '"$EBROOTPYTORCH"/lib/*/site-packages/nvidia/cu13/include "$CUDA_HOME"/{,targets/*/}include'
    )
    includes = f'$(printf -- "-isystem %s " {folders}) -I{ROOT}/extension/kernels'
    command = f"g++ -std=c++17 -fsyntax-only {includes} {HERE}/cublaslt_interface.cpp"
    assert newest.shell(f"{command} 2>&1") == ""


def test_the_real_library_is_found_under_site_packages(oldest, newest):
    """PyTorch 1.11 has no FP8 cuBLASLt of its own, and no loader path leads to this one."""
    site = newest.shell('echo "$EBROOTPYTORCH"/lib/*/site-packages').strip()
    code = f"import sys, fp8ext; sys.path.append('{site}'); print(fp8ext._gemm.cublaslt._version())"
    assert int(oldest.python(code)) >= 130000

"""ci/gpu-check, on the simulated GPU."""

import json

import pytest

from support import ROOT, mock_program

pytestmark = pytest.mark.long
SMALL = "--size 128 --tokens 16 --lengths 32 --heads 2 --rounds 1 --peers eager copy bfloat16"


@pytest.fixture(scope="module")
def gpu_check(simulation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-check")
    # A mock: compute-sanitizer needs a real card. This drops its options, and runs the tests.
    mock_program(
        folder / "bin", "compute-sanitizer", 'while [ -z "${1##--*}" ]; do shift 2; done; "$@"'
    )

    def run(card, parts, env="", **options):
        env += f" GPU_CHECK_DIR={folder} BENCH_ARGS='{SMALL}' PATH=$PATH:{folder}/bin"
        return simulation.run(card, f"{ROOT}/ci/gpu-check {parts}", env=env, **options)

    run.folder = folder
    return run


def test_every_part_passes_on_an_h100(gpu_check):
    output = gpu_check("h100", "")
    assert output.startswith("Simulated H100")
    for part in ("build", "suite", "training", "ranks", "double", "sanitizer", "bench"):
        assert f"gpu-check: {part} passed" in output
    assert "cuBLASLt equals the double." in output
    assert "Simulated H100" in json.dumps(json.loads((gpu_check.folder / "bench.json").read_text()))


def test_an_a100_has_no_cublaslt_to_check(gpu_check):
    assert "gpu-check: training passed" in gpu_check("a100", "training")
    assert "adds only as capability 8.9 and 9.0 do" in gpu_check("a100", "double", expect=3)


def test_a_cublaslt_that_cannot_multiply_fails_it(gpu_check):
    output = gpu_check("h100", "double", env="SIMULATED_CUBLASLT_MAX_K=0", expect=1)
    assert "has no kernel" in output


def test_a_card_that_adds_in_another_way_fails_it(simulation):
    """The card is an L40S, and the comparison is told that it is an H100."""
    code = f"""
        import runpy, sys, torch
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        sys.stdout, sys.path[0] = sys.stderr, "{ROOT}/tests/cuda"
        runpy.run_module("against_double", run_name="__main__")
        """
    assert "cuBLASLt differs from the double." in simulation.python("l40s", code, expect=1)

"""The installed suite's CUDA tests, on the simulated GPU."""

import fnmatch
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fp8build.host.cuda import Capability
from fp8build.matrix.globs import matcher
from fp8build.matrix.load import parse
from simulated import PYTEST
from support import ROOT, new_shell

HERE = Path(__file__).parent
RECIPES = ("current", "delayed", "rowwise", "blockwise")

# docs/simulated-gpu.md says why. A test that skips for another reason than these fails the run.
REAL_CARD_ONLY = [
    "test_inductor_equals_eager*",
    "test_more_than_2_to_the_31_elements*",
    "test_scaled_mm_is_within_the_same_bound*blockwise*",
]
NOT_ON_AN_A100 = "has no FP8 tensor cores|the FP8 convert needs a GPU of capability 8.9"
NOT_IN_1_11 = r"needs (FSDP2 of )?PyTorch [12]\.\d+|has no flash attention|could not import"

SHARES = {
    "h100": "test_linear and cublaslt or test_graphs and hardware or test_gpu and hardware and not"
    " (more_work or more_than) or test_accumulation and 4096 and current or test_stored and"
    " hardware and bfloat16 or test_blocks.py and hardware and bfloat16 and e4m3 or test_attention"
    " and (memory or grid) and not tiled or cuda-2 and (mixed-delayed and gathering or"
    " causal-balanced-hybrid) or test_fusion and not (integer or float16 or compiled)"
    " or test_sharing and not compiled or test_optim and hardware and (recorded or replays)"
    " or test_experts and cublaslt",
    "a100": "test_linear and cuda-bfloat16 and not float32 or whole_step and integer and True",
}


def run_suite(simulation, card, selection, folder):
    """The names of the tests that passed, why the others skipped, and the kernels that ran."""
    arguments = ["--pyargs", "fp8ext.testing", "-k", selection, "--junitxml", "junit.xml"]
    code = f"""
        import sys, pytest, simulated_gpu
        status = pytest.main({[*shlex.split(PYTEST)[3:], *arguments]})
        print(*simulated_gpu.kernel_launches())
        sys.exit(status)
        """
    *_, summary, kernels = simulation.python(card, code, cwd=folder).splitlines()
    print(f"PyTorch {simulation.release}, {card}: {summary}")
    skips = {
        case.get("name"): case.find("skipped")
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
    }
    passed = [name for name, skip in skips.items() if skip is None]
    reasons = {name: skip.get("message") for name, skip in skips.items() if skip is not None}
    return passed, reasons, set(kernels.split())


def is_expected(reason, release, card):
    """Whether the committed matrix expects the skip."""
    return any(
        matcher(rule.reason)(reason.partition("\n")[0])
        for rule in parse(ROOT / "matrix.toml").packages[0].expected_skips
        if rule.pytorch is None or release in rule.pytorch
        if not rule.capability or Capability.parse(card) in rule.capability
    )


def all_kernels():
    text = "".join(path.read_text() for path in ROOT.glob("extension/kernels/cuda/*.cu"))
    return set(re.findall(r"(\w+_kernel)\(Skip skip", text))


def test_a_share_that_covers_every_kernel_and_recipe(simulation, tmp_path):
    launched = set()
    for card, selection in SHARES.items():
        passed, skipped, kernels = run_suite(simulation, card, f"cuda and ({selection})", tmp_path)
        launched |= kernels
        assert skipped == {}
        for test in ("test_any_shape", "test_a_whole_step_replays_from_a_graph"):
            for recipe in RECIPES:
                assert fnmatch.filter(passed, f"{test}*{recipe}*")
    assert launched == all_kernels()


@pytest.mark.parametrize(
    "any_simulation",
    ["2.13.0", pytest.param("1.11.0", marks=pytest.mark.own_target)],
    indirect=True,
)
def test_what_only_the_simulation_can_show(any_simulation, tmp_path):
    command = f"{PYTEST} --noconftest -c /dev/null {HERE}/on_device"
    output = any_simulation.run("h100", command, cwd=tmp_path, env="PYTHONDONTWRITEBYTECODE=1")
    assert ("skipped" in output) == (any_simulation.release == "1.11.0")  # which has no Inductor


@pytest.mark.own_target
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_every_cuda_test_passes_or_is_listed(any_simulation, card, tmp_path):
    excuses = [NOT_ON_AN_A100] if card == "a100" else []
    if any_simulation.release == "1.11.0":
        excuses.append(NOT_IN_1_11)
    else:
        any_simulation.install_peers()
    _, skipped, kernels = run_suite(any_simulation, f"--devices 4 {card}", "cuda", tmp_path)
    unexplained = {
        name: reason
        for name, reason in skipped.items()
        if not any(fnmatch.fnmatch(name, pattern) for pattern in REAL_CARD_ONLY)
        and not any(re.search(excuse, reason) for excuse in excuses)
    }
    assert unexplained == {}
    unexpected = {
        name: reason
        for name, reason in skipped.items()
        if not is_expected(reason, any_simulation.release, card) and "GiB" not in reason
    }
    assert unexpected == {}  # a real card has the memory
    assert kernels == all_kernels()


def test_a_program_may_end_right_after_its_backward_pass(simulation):
    """On one core, with no switch of the GIL, autograd's thread is still at work at the end."""
    code = """
        import os, sys
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import torch
        sys.setswitchinterval(100)
        x = torch.ones(3, device="cuda", requires_grad=True)
        grad = torch.autograd.grad(2 * x, [x], torch.ones_like(x))
        print(grad[0].shape[0])
        del grad
        """
    assert simulation.python("h100", code) == "3\n"


def test_the_command_names_what_it_lacks(newest):
    tool = ROOT / "ci/simulated-gpu"
    assert "invalid choice: 'h200'" in new_shell(f"{tool} h200 true", expect=2)
    assert "give a command" in new_shell(f"{tool} h100", expect=2)
    assert "is a CUDA build. This needs a CPU build" in newest.shell(f"{tool} h100 true", expect=3)

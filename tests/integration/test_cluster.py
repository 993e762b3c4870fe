"""A real Slurm on loopback, whose nodes claim GPUs and have none."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab import built, cells, gated_tests, is_gone, outcomes, ran, wait_for
from support import ROOT, fp8build, mock_program, toy_matrix, write_files

A100 = '[nodes.a100]\nsbatch = ["--gres=gpu:a100:1"]\n'
H100 = '[nodes.h100]\nsbatch = ["--gres", "gpu:h100:1"]\n'
PART_WAY = {"test_first": "passed", "test_gate": "not-run", "test_last": "not-run"}
ALL_PASSED = dict.fromkeys(PART_WAY, "passed")


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def jobs(folder, states="all"):
    """The id and state of each job of the runs in `folder`."""
    rows = slurm("squeue", "--noheader", f"--states={states}", "--format=%A %T %Z").splitlines()
    return [tuple(row.split()[:2]) for row in rows if f"{folder}/" in row]


def gated(lab, folder, nodes=A100, *, closed=False):
    """One package, built once. Its tests lie beside each matrix."""
    write_files(folder, {"test_gated.py": gated_tests(folder), **({"gate": ""} if closed else {})})
    lab.project(folder, "gated", rest=nodes, tests=["test_gated.py"])
    if not (lab.prefix / "modules/all/gated").exists():
        lab.run(folder, "build")


@pytest.fixture(scope="module", autouse=True)
def over_time(cluster, lab, tmp_path_factory):
    """Slurm's shortest limit is a minute, so this run goes on beside the other tests."""
    folder = tmp_path_factory.mktemp("over-time")
    gated(lab, folder, '[nodes.h100]\nsbatch = ["--time=1", "--partition=h100"]', closed=True)
    with lab.started(folder, "test") as process:
        yield folder, process


@pytest.mark.long
def test_two_trees_side_by_side(lab, tmp_path):
    test = f"""
        import os, pathlib, time, pytest, torch
        def test_side_by_side(record_property):
            record_property("backend", "cpu")
            pathlib.Path("{tmp_path}", os.environ["NODE"]).touch()
            here = pathlib.Path("{tmp_path}")
            while (here / "meet").exists() and len(list(here.glob("?100"))) < 2:
                time.sleep(0.05)
        def test_clean():
            assert not [name for name in os.environ if name.startswith(("SLURM", "INNOCENT"))]
            assert torch.get_num_threads() == 1  # the node has 128
        def test_ring(): assert os.environ["NODE"] == "h100"
        @pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        def test_cuda(): pass
        """
    tree = tmp_path / "tree"
    rest = f"""{A100}capability = "8.0"\nsetup = ["export NODE=a100"]
        {H100}prefix = "tree"\nsetup = "export NODE=h100"
        [[exclusions]]\ntests = "*test_ring"\nnode = "a100"\nreason = "hangs"\nexpires = 2999-01-01
        """
    sanity = [f"echo $SLURM_JOB_ID >> {tmp_path}/built"]
    lab.project(
        tmp_path, "wide", {"tests/test_toy.py": test}, rest, gpu_tests="*cuda*", sanity=sanity
    )
    env = {"SLURM_JOB_ID": 7, "SBATCH_PARTITION": "none", "SQUEUE_NAMES": "x", "INNOCENT": "1"}

    assert built(lab.run(tmp_path, "run", "--node", "h100", env=env)) == []  # not on this host
    assert [state for _, state in jobs(tmp_path)] == ["COMPLETED"] * 2
    assert not (lab.prefix / "modules/all/wide").exists()
    assert lab.value("wide", tree) == "1"
    assert f"module use {tree}/" in lab.run(tmp_path, "env", "--node", "h100").stdout

    lab.run(tmp_path, "build")
    (tmp_path / "h100").rename(tmp_path / "meet")
    result = lab.run(tmp_path, "test", env=env, expect=3)

    a100, h100 = cells(tmp_path)
    assert (a100["verdict"], h100["verdict"]) == ("incomplete", "passed")
    assert "declares capability 8.0, but no GPU ran" in result.stdout
    both = {"test_side_by_side": "passed", "test_clean": "passed", "test_cuda": "skipped"}
    assert outcomes(a100) == {**both, "test_ring": "excluded"}
    assert outcomes(h100) == {**both, "test_ring": "passed"}
    for cell, prefix in ((a100, lab.prefix), (h100, tree)):
        assert cell["module_file"] == f"{prefix}/modules/all/wide/1.0-PyTorch-1.11.0-lab.lua"
        assert (cell["job"], "COMPLETED") in jobs(tmp_path)
        assert (cell["backends"], bool(cell["processor"])) == (["cpu"], True)
    assert (
        "| node a100 | hangs | 2999-01-01 | 1 excluded |"
        in (tmp_path / "run/report.md").read_text()
    )


def test_fp8ext_on_an_a100_node_without_its_gpu_is_incomplete(prefix, tmp_path):
    entry = '[[pytorch]]\nfrom = "wheel"\nversion = "2.14.1"\npython = "3.11"\ncuda = "13.0"\n'
    text = (ROOT / "matrix.toml").read_text().partition("[[pytorch]]")[0]
    text = text.replace('"extension"', '"builtin:fp8ext"').replace(
        'testing"', 'testing", "-k", "transpose"'
    )
    (tmp_path / "matrix.toml").write_text(f'{text}{entry}{A100}capability = "8.0"\n{H100}')
    result = fp8build("run", "--prefix", prefix, "--run-dir", "run", cwd=tmp_path, expect=3)
    assert [cell["verdict"] for cell in cells(tmp_path)] == ["incomplete", "passed"]
    assert "digests agree across 2 cells" in result.stdout


@pytest.mark.long
def test_the_torchrun_example_learns_on_two_nodes(release, tmp_path):
    submit = f"sbatch --wait --nodes=2 --cpus-per-task=2 --output={tmp_path}/out"
    release.shell(
        f"export SLURM_CONF={os.environ['SLURM_CONF']} RANKS_PER_NODE=2 GLOO_SOCKET_IFNAME=lo\n"
        f"{submit} examples/train_across_ranks.sbatch --context 2 || cat {tmp_path}/out >&2",
        cwd=ROOT,
    )
    output = (tmp_path / "out").read_text()
    how = "DDP" if "1.11" in release.module else "FSDP2 with FP8 all-gather"
    assert re.search(f"{how} on 4 \\w+ ranks, 2 to a sequence", output), output
    losses = [float(one) for one in re.findall(r"step \d+: loss (\S+)", output)]
    assert len(losses) == 4, output
    assert losses[-1] < 0.6 * losses[0]


def test_cells_whose_digests_differ_fail(lab, tmp_path):
    gated(lab, tmp_path, f'{A100}setup = "export N=1"\n{H100}setup = "export N=2"')
    test = "import os\ndef test_it(record_property): record_property('digest:n', os.environ['N'])"
    write_files(tmp_path, {"test_gated.py": test})
    assert "1 of 1 digests differ" in lab.run(tmp_path, "test", expect=1).stdout


def test_scancel_and_then_rerun_failed(lab, tmp_path):
    gated(lab, tmp_path, closed=True)
    with lab.started(tmp_path, "test") as process:
        wait_for(lambda: "gate" in ran(tmp_path), process)
        slurm("scancel", jobs(tmp_path)[0][0])
        assert process.wait() == 3
    [cell] = cells(tmp_path)
    assert outcomes(cell) == PART_WAY
    assert "was cancelled before it finished" in cell["error"]
    assert is_gone((tmp_path / "pid").read_text())

    (tmp_path / "gate").unlink()
    lab.run(tmp_path, "test", "--rerun-failed")
    assert outcomes(cells(tmp_path)[0]) == ALL_PASSED
    assert ran(tmp_path) == ["first", "gate", "gate", "last"]


def test_a_job_that_is_killed_leaves_no_process(lab, tmp_path):
    gated(lab, tmp_path, closed=True)
    with lab.started(tmp_path, "test") as process:
        wait_for(lambda: "gate" in ran(tmp_path), process)
        slurm("scancel", "--batch", "--signal=KILL", jobs(tmp_path)[0][0])
        assert process.wait() == 3
    assert outcomes(cells(tmp_path)[0]) == PART_WAY
    wait_for(lambda: is_gone((tmp_path / "pid").read_text()))


def test_ctrl_c_cancels_the_jobs(lab, tmp_path):
    gated(lab, tmp_path, f'{A100}[nodes.later]\nsbatch = ["--hold"]', closed=True)
    with lab.started(tmp_path, "test") as process:
        wait_for(lambda: "gate" in ran(tmp_path), process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_for(lambda: [state for _, state in jobs(tmp_path)] == ["CANCELLED"] * 2)
    assert outcomes(cells(tmp_path)[0]) == PART_WAY
    assert "has not ended" in fp8build("report", tmp_path / "run", expect=3).stdout


def test_a_run_outlives_its_terminal(lab, tmp_path):
    gated(lab, tmp_path, closed=True)
    with lab.started(tmp_path, "test") as process:
        wait_for(lambda: "gate" in ran(tmp_path), process)
        process.send_signal(signal.SIGHUP)
        assert "is in use" in lab.run(tmp_path, "run", expect=2).stderr
        (tmp_path / "gate").unlink()
        assert process.wait() == 0
    assert "3 passed" in lab.run(tmp_path, "test").stdout
    assert len(jobs(tmp_path)) == 1
    lab.run(tmp_path, "test")  # once it has been seen, the folder takes a new run
    assert len(jobs(tmp_path)) == 2


@pytest.mark.parametrize("code", [0, 130])
def test_a_second_terminal_follows_or_cancels(lab, tmp_path, code):
    gated(lab, tmp_path, closed=True)
    with lab.started(tmp_path, "test") as first:
        wait_for(lambda: "gate" in ran(tmp_path), first)
        with lab.started(tmp_path, "test") as second:
            wait_for(lambda: "Following" in (tmp_path / "said").read_text(), second)
            second.send_signal(signal.SIGINT) if code else (tmp_path / "gate").unlink()
            assert (first.wait(), second.wait()) == (code, code)
    wait_for(
        lambda: [state for _, state in jobs(tmp_path)] == ["CANCELLED" if code else "COMPLETED"]
    )


def test_a_follower_s_lost_terminal_cancels_nothing(lab, tmp_path):
    gated(lab, tmp_path, closed=True)
    with lab.started(tmp_path, "test") as first:
        wait_for(lambda: "gate" in ran(tmp_path), first)
        with lab.started(tmp_path, "test") as second:
            wait_for(lambda: "Following" in (tmp_path / "said").read_text(), second)
            second.send_signal(signal.SIGHUP)
            assert second.wait() == -signal.SIGHUP
        (tmp_path / "gate").unlink()
        assert first.wait() == 0


def test_a_job_that_could_not_be_cancelled_keeps_its_folder(lab, tmp_path):
    gated(lab, tmp_path, closed=True)
    mock_program(tmp_path / "bin", "scancel", "exit 1")
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    with lab.started(tmp_path, "test", env=env) as process:
        wait_for(lambda: "gate" in ran(tmp_path), process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert "may be alive" in lab.run(tmp_path, "test", expect=2).stderr
    (tmp_path / "gate").unlink()


def test_a_rerun_forgets_no_failure_and_trusts_no_changed_node(lab, tmp_path):
    nodes = (
        '[nodes.good]\nsetup = "export GITHUB_TOKEN=mine {}"\n[nodes.bad]\nsetup = "export BAD=1"'
    )
    gated(lab, tmp_path, nodes.format(""))
    test = "import os\ndef test_it(): assert not {'BAD', 'GITHUB_TOKEN'} & set(os.environ)"
    write_files(tmp_path, {"test_gated.py": test})
    lab.run(tmp_path, "test", expect=1)
    lab.run(tmp_path, "test", "--rerun-failed", "--node", "good", expect=1)
    assert [cell["verdict"] for cell in cells(tmp_path)] == ["passed", "failed"]
    gated(lab, tmp_path, nodes.format("BAD=1"))
    write_files(tmp_path, {"test_gated.py": test})
    lab.run(tmp_path, "test", "--rerun-failed", "--node", "good", expect=1)
    assert [cell["verdict"] for cell in cells(tmp_path)] == ["failed", "failed"]


@pytest.mark.parametrize("stage", ["before sbatch", "in sbatch", "testing", "job done"])
def test_after_sigkill_the_same_run_dir_attaches(lab, tmp_path, stage):
    gated(lab, tmp_path, closed=True)
    real = f'{shutil.which("sbatch")} "$@"'
    wrappers = {"before sbatch": "kill -9 $PPID", "in sbatch": f"{real}; kill -9 $PPID"}
    mock_program(tmp_path / "bin", "sbatch", wrappers.get(stage, real))
    with lab.started(
        tmp_path, "test", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    ) as process:
        if stage not in wrappers:
            wait_for(lambda: "gate" in ran(tmp_path), process)
            process.kill()
        assert process.wait() == -signal.SIGKILL
    if stage == "testing":
        report = fp8build("report", tmp_path / "run", "--format", "json", expect=3).stdout
        assert outcomes(json.loads(report)["cells"][0]) == PART_WAY
        assert "may be alive" in lab.run(tmp_path, "run", expect=2).stderr
    (tmp_path / "gate").unlink()
    if stage == "job done":
        wait_for(lambda: jobs(tmp_path, "completed"))
        assert "3 passed" in fp8build("report", tmp_path / "run", expect=3).stdout

    assert "Going on with the run" in lab.run(tmp_path, "test").stderr

    assert outcomes(cells(tmp_path)[0]) == ALL_PASSED
    assert (ran(tmp_path), len(jobs(tmp_path))) == (["first", "gate", "last"], 1)


def test_slurm_s_passing_refusals_are_tried_again(lab, tmp_path):
    """Mocks in front of the real programs give the answers that a busy controller gives."""
    gated(lab, tmp_path, closed=True)
    count = 'echo >> "$0.calls"; n=$(wc -l < "$0.calls")'
    timed_out = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'
    sbatch = f"""{count}; case $n in
        1) echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1;;
        *) {shutil.which("sbatch")} "$@" > /dev/null; {timed_out};; esac"""
    squeue = f"""{count}; case $n in 3|5|6) {timed_out};; 7) ;;
        *) exec {shutil.which("squeue")} "$@";; esac"""
    for name, script in {"sbatch": sbatch, "squeue": squeue}.items():
        mock_program(tmp_path / "bin", name, script)
    calls = tmp_path / "bin/squeue.calls"
    with lab.started(
        tmp_path, "test", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    ) as process:
        wait_for(lambda: calls.exists() and len(calls.read_text()) > 7, process)
        (tmp_path / "gate").unlink()
        assert process.wait() == 0
    assert (ran(tmp_path), len(jobs(tmp_path))) == (["first", "gate", "last"], 1)


def test_jobs_that_never_start(lab, tmp_path):
    nodes = f"""{A100}drain_timeout = 1\n{H100}
        [nodes.wrong]\nsbatch = ["--partition=none"]
        [nodes.held]\nsbatch = ["--hold", "-p", "h100"]\nqueue_timeout = 1
        [nodes.unready]\nsbatch = ["-p", "h100"]
        setup = ["A_TOKEN=zq81hfk2; A_TOKEN=zq81hfk2 cd /no/such"]
        [nodes.long]\nsbatch = ["-p", "short", "--time=9"]\ndrain_timeout = 1
        """
    gated(lab, tmp_path, nodes)
    slurm("scontrol", "create", "partitionname=short", "nodes=h100", "maxtime=1")
    slurm("scontrol", "update", "nodename=a100", "state=drain", "reason=test")
    try:
        assert "nodes.a100: Slurm would not start" in lab.run(tmp_path, "doctor", expect=3).stderr
        lab.run(tmp_path, "test", expect=3)
    finally:
        slurm("scontrol", "update", "nodename=a100", "state=resume")
    drained, fine, wrong, held, unready, long = cells(tmp_path)
    assert fine["verdict"] == "passed"
    assert "No node can take job" in drained["error"]
    assert "Invalid partition" in wrong["error"]
    assert "did not start within queue_timeout" in held["error"]
    assert "The setup line failed: A_TOKEN=***; A_TOKEN=*** cd /no/such" in unready["error"]
    assert "PartitionTimeLimit" in long["error"]
    assert jobs(tmp_path, "pending") == []


def test_a_lost_build_job_and_a_host_without_slurm(lab, tmp_path):
    gated(lab, tmp_path)
    nodes = f'{lab.entry}name = "lab"\n{A100}prefix = "tree"\nsetup = "exit 1"'
    toy_matrix(tmp_path, nodes, name="gated", tests=["test_gated.py"])
    assert "It was not built. Job " in lab.run(tmp_path, "run", expect=3).stdout

    gated(lab, tmp_path)
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("sbatch", "squeue", "scancel"):
            (tmp_path / "bin").mkdir(exist_ok=True)
            (tmp_path / "bin" / program.name).symlink_to(program)
    env = {"PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}"}
    assert "This host has no sbatch" in lab.run(tmp_path, "test", env=env, expect=3).stdout


def test_the_job_s_time_limit(over_time):
    folder, process = over_time
    assert process.wait() == 3
    [cell] = cells(folder)
    assert "reached its time limit" in cell["error"]
    assert outcomes(cell) == PART_WAY

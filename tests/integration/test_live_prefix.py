"""A tree that people use while it is rebuilt, killed, filled up and shared."""

import grp
import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.util import lock
from lab import built, cells, gated_tests, is_gone, outcomes, ran, wait_for
from support import FP8BUILD, ROOT, fp8build, new_shell, write_files


def version(lab, folder, name, value, **package):
    write_files(folder, {"test_gated.py": gated_tests(folder)})
    files = {f"{name}/__init__.py": f"VALUE = {value}", f"{name}/late.py": f"VALUE = {value}"}
    lab.project(folder, name, files, tests=["test_gated.py"], **package)


def test_users_keep_the_old_module_until_the_new_one_passes(lab, tmp_path):
    version(lab, tmp_path, "live", 1)
    lab.run(tmp_path, "build")
    setup = fp8build("env", "--prefix", lab.prefix).stdout
    look = "(module load live && python -c 'import live; print(live.VALUE)' || echo broken)"
    job = "import live; input(); import live.late; print(live.late.VALUE)"
    shell = {"env": {"PATH": os.defpath}, "text": True, "stdin": -1, "stdout": -1}
    with (
        subprocess.Popen(
            ["bash", "-c", f"{setup}\nuntil read -t 0.2; do {look}; done"], **shell
        ) as user,
        subprocess.Popen(
            ["bash", "-c", f"{setup}\nmodule load live; python -c '{job}'"], **shell
        ) as old,
    ):
        try:
            version(lab, tmp_path, "live", 2)
            (tmp_path / "broken").touch()
            assert (
                "Users do not get this build of live/" in lab.run(tmp_path, "run", expect=1).stdout
            )
            assert "/fp8build/builds/live/" in cells(tmp_path)[0]["module_file"]
            assert lab.value("live") == "1"

            (tmp_path / "broken").unlink()
            result = lab.run(tmp_path, "run", "--rerun-failed")
            assert (built(result), lab.value("live")) == ([], "2")
            assert "1 tests of lab@local passed only when the run was repeated" in result.stdout
            assert ran(tmp_path) == ["first", "gate", "last", "last", "last"]
        finally:
            seen, late = user.communicate("\n")[0].split(), old.communicate("\n")[0]
    assert seen == sorted(seen)
    assert {"1"} <= set(seen) <= {"1", "2"}
    assert late == "1\n"

    first = lab.prefix / "software/live/1.0-PyTorch-1.11.0-lab"
    assert str(first) not in lab.run(tmp_path, "prune").stdout
    assert str(first) not in lab.run(tmp_path, "prune", "--days", "0").stdout  # for a rollback
    assert f"removed: {first}\n" in lab.run(tmp_path, "prune", "--days", "0", "--all").stdout
    assert (first.exists(), lab.value("live")) == (False, "2")


def test_rerun_failed_trusts_nothing_about_other_tests(lab, tmp_path):
    version(lab, tmp_path, "steady", 1)
    lab.run(tmp_path, "build")
    assert "holds no run" in lab.run(tmp_path, "test", "--rerun-failed", expect=2).stderr
    lab.run(tmp_path, "test")
    assert "3 passed" in lab.run(tmp_path, "test", "--rerun-failed").stdout
    assert len(ran(tmp_path)) == 3
    (tmp_path / "test_gated.py").write_text("def test_first(): 1 / 0")
    assert "have changed" in lab.run(tmp_path, "test", "--rerun-failed", expect=1).stderr


@pytest.mark.long
def test_sigkill_at_each_stage_of_a_rebuild(lab, tmp_path):
    version(lab, tmp_path, "killed", 1)
    lab.run(tmp_path, "build")
    mark, gate = tmp_path / "building", tmp_path / "gate"
    sanity = f"trap '' TERM; echo $$ > {mark}; while [ -e {gate} ]; do sleep 0.1; done"
    version(lab, tmp_path, "killed", 2, sanity=[sanity])
    publishing = lock.DirectoryLock(lab.prefix / "fp8build/publishing")

    def kill_when(condition, stop=signal.SIGKILL):
        gate.touch()
        with lab.started(tmp_path, "run") as process:
            wait_for(lambda: condition(process), process)
            process.send_signal(stop)
            assert process.wait() in (130, -signal.SIGKILL)
        assert "has not ended" in fp8build("report", tmp_path / "run", expect=3).stdout
        assert lab.value("killed") == "1"

    kill_when(
        lambda _: (
            (tmp_path / "run/results.json").exists() and (lab.prefix / "fp8build/building").exists()
        )
    )
    for stop in (signal.SIGTERM, signal.SIGKILL):
        kill_when(lambda _: mark.exists() and mark.read_text(), stop)
        wait_for(lambda: is_gone(mark.read_text()))
        mark.unlink()

    def testing(process):
        wait_for(mark.exists, process)
        gate.unlink()
        wait_for((tmp_path / "run/cells").exists, process)
        gate.touch()
        return wait_for(lambda: "gate" in ran(tmp_path), process)

    kill_when(testing)
    wait_for(lambda: is_gone((tmp_path / "pid").read_text()))

    with publishing.held("the test"):
        kill_when(
            lambda _: gate.unlink(True) or "Waiting for another" in (tmp_path / "said").read_text()
        )
    assert built(lab.run(tmp_path, "run")) == []
    assert (lab.value("killed"), ran(tmp_path)) == ("2", ["first", "gate", "gate", "last"])
    assert len(list(lab.prefix.glob("software/.rebuilds/*/killed"))) == 1


def test_two_runs_on_one_prefix(lab, tmp_path):
    slow, quick = tmp_path / "slow", tmp_path / "quick"
    version(lab, slow, "shared", 1)
    version(lab, quick, "shared", 2)
    (slow / "gate").touch()
    with lab.started(slow, "run") as first:
        wait_for(lambda: "gate" in ran(slow), first)
        lab.run(quick, "run")
        (slow / "gate").unlink()
        assert first.wait() == 0
    assert cells(slow)[0]["module_root"] != cells(quick)[0]["module_root"]
    assert "another run has installed a newer shared/" in cells(slow)[0]["held_back"]
    assert lab.value("shared") == "2"


def in_namespace(script, cwd):
    command = ["unshare", "--map-root-user", "--mount", "bash", "-ec", script]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def test_a_full_disk(lab, tmp_path):
    version(lab, tmp_path, "full", 1)
    lab.run(tmp_path, "build")
    command = shlex.join([*FP8BUILD, "run", "--offline", f"--prefix={lab.prefix}", "--run-dir"])
    small = "mkdir -p {0}; mount -t tmpfs -o size={1} none {0}"

    version(lab, tmp_path, "full", 2)
    script = f"{small.format(lab.prefix / 'software/.rebuilds', '4k')}; ! {command} run"
    assert "No space left" in in_namespace(script, tmp_path)
    assert (cells(tmp_path)[0]["verdict"], lab.value("full")) == ("failed", "1")

    version(lab, tmp_path, "full", 1)
    test = f"""
        import os, pytest
        def test_first(): pass
        def test_fill():
            if not os.path.exists("{tmp_path}/filled"):
                os.system("touch {tmp_path}/filled; cat /dev/zero > {tmp_path}/small/filler")
        @pytest.mark.parametrize("n", range(100))
        def test_later(n): pass
        """
    write_files(tmp_path, {"test_gated.py": test})
    report = shlex.join([*FP8BUILD, "report", "--format=json", "small/run"])
    script = f"""{small.format("small", "1m")}
        {command} small/run || test $? = 3
        if {report} > full.json; then exit 1; fi
        rm small/filler; {command} small/run --rerun-failed"""
    said = in_namespace(script, tmp_path)
    assert re.search(r"small/run/\S+: No space left on device", said)
    assert "102 passed" in said
    assert (
        outcomes(json.loads((tmp_path / "full.json").read_text())["cells"][0])["test_first"]
        == "passed"
    )


def test_another_user_tests_on_a_read_only_tree(lab, prefix, tmp_path):
    """As root, it is really another user. Else it is this one, under another number."""
    lab.project(tmp_path, "readable")
    lab.run(tmp_path, "build")
    home = tmp_path / "home"
    home.mkdir()
    home.chmod(0o777)
    needed = [
        Path(path).resolve()
        for path in (ROOT, prefix, sys.base_prefix, sys.prefix, lab.prefix, tmp_path)
    ]
    lines = [f"mount --bind -o ro {lab.prefix} {lab.prefix}"]
    if os.getuid() == 0:
        # In this namespace only, open copies take the place of the private folders above them.
        above = {p for path in needed for p in (path, *path.parents) if not p.stat().st_mode & 0o1}
        lines += [
            f"""t=$(mktemp -d -p /dev/shm); mount -t tmpfs -o mode=755 none $t
            for x in {folder}/* {folder}/.[!.]*; do [ -e "$x" ] || continue; n=$t/${{x##*/}}
            if [ -d "$x" ]; then mkdir "$n"; else touch "$n"; fi; mount --rbind "$x" "$n"; done
            mount --move $t {folder}; rmdir $t"""
            for folder in sorted(above)
        ]
        start, become = "unshare --mount", "setpriv --reuid=65534 --regid=65534 --clear-groups"
    else:
        start, become = "unshare --map-root-user --mount", "unshare --map-user=65534"
    command = shlex.join([*FP8BUILD, "test", f"--prefix={lab.prefix}"])
    lines += [f"cd {tmp_path}", f"HOME={home} {become} {command}"]
    said = new_shell(f"{start} bash -ec {shlex.quote(chr(10).join(lines))}")
    assert "1 passed" in said
    assert list(home.glob(".local/share/fp8build/runs/*/results.json"))


def test_the_site_s_umask_group_and_read_only_settings_hold(lab, tmp_path):
    group = grp.getgrgid(4 if os.getuid() == 0 else os.getgid())
    env = {"EASYBUILD_UMASK": "002", "EASYBUILD_GROUP": group.gr_name}
    env["EASYBUILD_READ_ONLY_INSTALLDIR"] = "1"
    for value in (1, 2):
        version(lab, tmp_path, "guarded", value)
        lab.run(tmp_path, "build", env=env)
    tree, module = Prefix.at(lab.prefix), Module("guarded", "1.0-PyTorch-1.11.0-lab")
    root, file = tree.install_folder(module), tree.module_file(module)
    installed = [root, *root.rglob("*")]
    shared = [file, file.parent, root.parent, root.parent.parent]
    assert {path.stat().st_gid for path in [*installed, *shared]} == {group.gr_gid}
    assert not [path for path in installed if path.stat().st_mode & 0o222]
    shared += (tree.state / "builds/guarded").rglob("*")
    assert [path for path in shared if not path.stat().st_mode & stat.S_IWGRP] == []
    assert "software/guarded/" in lab.run(tmp_path, "prune", "--days", "0", "--all").stdout

"""Publications, rollbacks and kills, as real Lmod and Environment Modules show them to users.

Mock module files stand in for what eb installs. test_a_year.py has the real ones.
"""

import itertools
import os
import shlex
import shutil
import signal
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

from fp8build.cli.main import cli
from fp8build.host.module import Module
from fp8build.host.naming import ModuleNaming
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Tool, module_tool
from fp8build.results import BuildResult
from fp8build.store import publish as publishing
from fp8build.store.builds import BuildStore
from fp8build.store.ledger import Ledger
from fp8build.store.publish import StagedBuild, publish
from fp8build.store.status import status_of
from fp8build.util.errors import BadInput, Failed
from fp8build.util.records import write_record
from support import FP8BUILD, WHEEL_ENTRY, content_of, new_shell, toy_matrix, write_files

SUFFIX = "-PyTorch-2.1.2"
CHANGES_FILES = {"os.rename", "os.symlink", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile"}


class Site:
    def __init__(self, folder, tool, program):
        naming = ModuleNaming(tool, "Lua" if tool == "Lmod" else "Tcl")
        self.prefix, self._program = replace(Prefix.at(folder), naming=naming), program
        record = self.prefix.state / f"host/{module_tool(naming).module.stem}.json"
        write_record(record, Tool(version="9", programs={"module": [str(program)]}))
        self.prefix.modules.mkdir()
        self._times = itertools.count(10**9)

    def build(self, name, label, *below):
        """Loading it sets the variable `name`, up to its slash, to `label`."""
        module = Module(*name.split("/"), "" if name.startswith("lib") else SUFFIX)
        build = BuildStore(self.prefix).begin(module, below)
        (root := build.record.root).mkdir(parents=True)
        lines = [f'local root = "{root}"', f'setenv("{module.name}", "{label}")']
        lines += [f'depends_on("{each.module}")' for each in below]
        if self.prefix.naming.syntax == "Tcl":
            lines = ["#%Module", f"set root {root}", f"setenv {module.name} {label}"]
            lines += [f"module load {each.module}" for each in below]
        write_files(build.file.parent, {build.file.name: "\n".join(lines) + "\n"})
        os.utime(build.file, (time := next(self._times), time))
        (link := build.modules / "ai" / module.name / build.file.name).parent.mkdir(parents=True)
        link.symlink_to(build.file)
        build.record.finished, build.record.inputs = True, label
        build.save()
        return build.installation

    def publish(self, *installations, failed=(), **options):
        """The last is a package. So is each one before it that is no library."""
        staged, store = {}, BuildStore(self.prefix)
        for end, package in enumerate(installations, start=1):
            own = installations[:end]
            if package.module.is_package:
                staged[package.module.name] = StagedBuild(
                    result=BuildResult(status="built"),
                    installations=own,
                    live_before=[live for each in own if (live := store.published(each.module))],
                    target=str(package.module),
                    requires=[each.module for each in own[:-1] if each.module.is_package],
                )
        return publish(self.prefix, staged, dict.fromkeys(failed, "it failed"), **options)

    def group(self, label, ops="1.0", models="1.0"):
        """A new build of a library, of ops on it, and of models on that."""
        library = self.build("lib/1", label)
        first = self.build(f"ops/{ops}", label, library)
        return library, first, self.build(f"models/{models}", label, first)

    def run(self, *arguments):
        arguments = [*arguments, "--prefix", str(self.prefix.root)]
        return CliRunner().invoke(cli, arguments, catch_exceptions=False).output

    def loads(self, *names):
        """The labels that each `module load` gives a user: of models, ops and lib."""
        setup = f"export MODULEPATH={self.prefix.module_path} LMOD_IGNORE_CACHE=1"
        show = "echo $models $ops $lib"
        each = (f'(eval "$({self._program} bash load {n} 2>/dev/null)"; {show})' for n in names)
        return new_shell("\n".join([setup, "set +e", *each])).splitlines()

    def defaults(self):
        own = (each for each in status_of(self.prefix) if each.parts.is_package)
        return [each.module.removesuffix(SUFFIX) for each in own if each.default is True]


@pytest.fixture(params=["Lmod", "EnvironmentModules"])
def site(request, tools, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Site(tmp_path / "prefix", request.param, tools[request.param])


@pytest.fixture
def lmod(tools, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Site(tmp_path / "prefix", "Lmod", tools["Lmod"])


@pytest.mark.parametrize(("failed", "held"), [("ops", "it needs ops/1.1"), ("models", "together")])
def test_a_group_is_published_together_or_not_at_all(lmod, failed, held):
    lmod.publish(*lmod.group("a"))
    before = content_of(lmod.prefix.modules)
    reasons = lmod.publish(*lmod.group("b", "1.1", "1.1"), failed=[failed])
    assert (reasons.pop(failed), held in str(reasons)) == ("it failed", True)
    assert content_of(lmod.prefix.modules) == before


@pytest.mark.parametrize("name", ["ops", "models/1.0", "lib/1"])
def test_a_rebuild_goes_back_with_its_group_and_stays_back_until_an_undo(lmod, name):
    lmod.publish(*lmod.group("a"))
    lmod.publish(*(second := lmod.group("b")))
    lmod.run("rollback", name)
    lmod.run("prune", "--days", "0")
    assert lmod.loads("models") == ["a a a"]
    assert "was rolled back on" in lmod.publish(*second)["models"]
    assert lmod.loads("models") == ["a a a"]
    lmod.run("rollback", "--undo", "ops")
    assert lmod.loads("models") == ["b b b"]
    with pytest.raises(BadInput, match="no rollback of ops to undo"):
        lmod.run("rollback", "--undo", "ops")


def test_a_new_version_stops_being_the_default_until_a_later_one_comes(site):
    library, *_ = first = site.group("a")
    site.publish(*first)
    ops = site.build("ops/1.10", "b", library)
    site.publish(library, ops, site.build("models/1.0", "b", ops))
    assert (site.loads("ops", "models"), site.defaults()[1]) == (["b a", "b b a"], "ops/1.10")

    site.run("rollback", "ops")
    assert site.loads("ops", "models", f"ops/1.10{SUFFIX}") == ["a a", "a a a", "b a"]
    assert site.defaults() == ["models/1.0", "ops/1.0"]
    assert "rolled back" in site.publish(library, ops, site.build("models/1.0", "c", ops))["models"]
    with pytest.raises(Failed, match=r"no build or version before ops/1\.0"):
        site.run("rollback", "ops")

    for version, label in (("1.9", "fix"), ("1.11", "next")):
        site.publish(library, site.build(f"ops/{version}", label, library))
        assert (site.loads("ops"), site.defaults()[1]) == ([f"{label} a"], f"ops/{version}")


def test_a_withdrawal_strands_nothing_and_can_be_undone(site):
    site.publish(*(group := site.group("a")))
    before = content_of(site.prefix.modules / "all")
    with pytest.raises(Failed, match=f"depends on ops/1.0{SUFFIX}: models/1.0{SUFFIX}"):
        site.run("withdraw", "ops/1.0")
    site.run("withdraw", "ops/1.0", "models/1.0")
    site.run("prune", "--days", "0")
    assert (site.loads("ops", "models"), site.defaults()) == (["", ""], [])
    assert [path.parent.name for path in site.prefix.modules.glob("ai/*/*")] == ["lib"]
    assert "was withdrawn" in site.publish(*group)["ops"]
    site.run("withdraw", "--undo", "models")
    assert content_of(site.prefix.modules / "all") == before
    site.run("withdraw", "models/1.0")
    assert (site.publish(*group, force=True), site.loads("models")) == ({}, ["a a a"])


def test_a_rollback_strands_no_module_that_has_only_been_on_the_new_build(lmod):
    lmod.publish(*lmod.group("a"))
    lmod.publish(*lmod.group("b", models="2.0"))
    theirs = write_files(lmod.prefix.module_path, {"own/1.lua": f'load("ops/1.0{SUFFIX}")'})
    before = content_of(lmod.prefix.modules)
    with pytest.raises(Failed, match=f"withdraw models/2.0{SUFFIX}, and move away .*/own/1.lua$"):
        lmod.run("rollback", "ops")
    assert content_of(lmod.prefix.modules) == before
    shutil.rmtree(theirs / "own")
    lmod.run("withdraw", "models/2.0")
    lmod.run("rollback", "ops")
    assert lmod.loads("models") == ["a a a"]
    with pytest.raises(Failed, match="needs a build of ops"):
        lmod.run("withdraw", "--undo", "models/2.0")


def test_what_a_person_wrote_of_defaults_is_kept(site):
    for version in ("1.0", "1.1"):
        site.publish(site.build(f"ops/{version}", version))
    name, line = ".modulerc", f"#%Module\nmodule-version ops/1.1{SUFFIX} {{}}"
    if site.prefix.naming.tool == "Lmod":
        name, line = ".modulerc.lua", f'module_version("ops/1.1{SUFFIX}", "{{}}")'
    file = site.prefix.module_path / "ops" / name
    file.write_text(line.format("default"))
    with pytest.raises(Failed, match="the default, and fp8build did not write it"):
        site.run("rollback", "ops")
    file.write_text(line.format("edge") + "\n")
    site.run("rollback", "ops")
    assert site.loads("ops", "ops/edge") == ["1.0", "1.1"]
    site.run("rollback", "--undo", "ops")
    assert (site.loads("ops"), file.read_text()) == (["1.1"], line.format("edge") + "\n")


def test_a_rolled_back_source_stays_back_and_a_mended_one_does_not(lmod):
    for label in "ab":
        library = lmod.build("lib/1", label)
        lmod.publish(library, lmod.build("ops/1.0", label, library))
    lmod.run("rollback", "ops")
    assert "was rolled back" in lmod.publish(library, lmod.build("ops/1.0", "b", library))["ops"]
    assert lmod.publish(library, lmod.build("ops/1.0", "c", library)) == {}
    assert lmod.loads("ops") == ["c b"]


def test_a_rollback_of_a_version_outlasts_a_withdrawal_but_not_force(lmod):
    for version in ("1.0", "1.1"):
        lmod.publish(ops := lmod.build(f"ops/{version}", version))
    lmod.publish(ops, lmod.build("models/1.0", "m", ops))
    with pytest.raises(Failed, match=f"withdraw models/1.0{SUFFIX}"):
        lmod.run("rollback", "ops")
    for command in (
        "withdraw models/1.0",
        "rollback ops",
        "withdraw ops/1.1",
        "withdraw --undo ops",
    ):
        lmod.run(*command.split())
    assert lmod.loads("ops", f"ops/1.1{SUFFIX}") == ["1.0", "1.1"]
    lmod.publish(ops, force=True)
    assert lmod.loads("ops") == ["1.1"]


def test_prune_keeps_what_a_whole_group_s_rollback_needs(lmod):
    lmod.publish(*lmod.group("a"))
    lmod.publish(*(group := lmod.group("b")))
    lmod.publish(*group[:2], lmod.build("models/1.0", "c", group[1]))
    lmod.run("prune", "--days", "0")
    lmod.run("rollback", "ops")
    assert lmod.loads("models") == ["a a a"]


def test_a_build_from_before_a_withdrawal_can_come_back(lmod):
    for label in "ab":
        lmod.publish(lmod.build("ops/1.0", label))
    file = write_files(lmod.prefix.module_path, {"own/1.lua": 'load("ops")'}) / "own/1.lua"
    with pytest.raises(Failed, match="own/1"):
        lmod.run("withdraw", "ops/1.0")
    file.unlink()
    lmod.run("withdraw", "ops/1.0")
    lmod.publish(lmod.build("ops/1.0", "c"))
    lmod.run("rollback", "ops")
    assert lmod.loads("ops") == ["a"]


def test_one_command_means_one_version_in_all_prefixes_and_is_done_once(lmod, tools, tmp_path):
    sites = [lmod, *(Site(tmp_path / name, "Lmod", tools["Lmod"]) for name in ("same", "behind"))]
    toy_matrix(tmp_path, WHEEL_ENTRY + '[nodes.a]\nprefix = "same"\n[nodes.b]\nprefix = "behind"\n')
    for site in sites:
        for name, label in [("0.9", "old"), ("1.0", "a"), ("1.1", "b"), ("1.1", "c")][
            : 2 if site is sites[2] else 4
        ]:
            site.publish(site.build(f"ops/{name}", label))

    def carry_out_once(prefix, publication, real=publishing.carry_out):
        if prefix.root != lmod.prefix.root:
            raise OSError("as if killed")
        real(prefix, publication)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publishing, "carry_out", carry_out_once)
        with pytest.raises(OSError, match="as if killed"):
            lmod.run("rollback", "ops")
    lmod.run("rollback", "ops")
    assert [site.loads("ops") for site in sites] == [["b"], ["b"], ["a"]]
    lmod.run("rollback", "ops", "--node", "a")
    lmod.run("rollback", "--undo", "ops")
    assert [site.loads("ops") for site in sites] == [["b"], ["b"], ["a"]]


def test_the_site_s_other_settings_count(site, tmp_path, monkeypatch):
    for version in ("1.0", "1.1"):
        site.publish(site.build(f"ops/{version}", version))
    alias = f"#%Module\nmodule-version ops/1.1{SUFFIX} {{}}\n"
    write_files(site.prefix.module_path, {"ops/.modulerc": alias.format("edge")})
    monkeypatch.setenv(
        "LMOD_MODULERCFILE", str(write_files(tmp_path, {"rc": alias.format("default")}) / "rc")
    )
    if site.prefix.naming.tool == "Lmod":
        with pytest.raises(Failed, match=r"still has ops/1\.1"):
            site.run("rollback", "ops")
        site.run("rollback", "--undo", "ops")
    monkeypatch.delenv("LMOD_MODULERCFILE")
    site.run("rollback", "ops")
    assert site.loads("ops", "ops/edge") == ["1.0", "1.1"]
    site.run("rollback", "--undo", "ops")
    assert site.defaults() == ["ops/1.1"]
    other = write_files(tmp_path / "other", {"ops/2.0": "#%Module\n"})
    site.prefix = replace(site.prefix, site_modules=(other, site.prefix.module_path))
    assert site.defaults() == []


def test_the_records_follow_the_site_s_umask(lmod):
    for label in "ab":
        lmod.publish(lmod.build("ops/1.0", label))
    command = shlex.join([*FP8BUILD, "rollback", "ops", "--prefix", str(lmod.prefix.root)])
    new_shell(f"umask 077; EASYBUILD_UMASK=002 {command}")
    (record,) = lmod.prefix.history.glob("publications/*-rollback.json")
    assert record.stat().st_mode & 0o777 == 0o664


def killed_at(step, change):
    """Makes the change in a child, which is killed before its step-th change of a file."""
    if (pid := os.fork()) == 0:
        steps = itertools.count()

        def hook(event, _):
            if event in CHANGES_FILES and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        try:
            change()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("action", ["publish", "rollback"])
def test_a_kill_at_any_point_leaves_a_whole_set_that_the_next_command_settles(
    site, tmp_path, monkeypatch, action
):
    """The group has a new version and rebuilds, so files come, change and set the default."""
    monkeypatch.setattr("fp8build.host.module_cache.refresh", lambda *_: ())  # there is no cache
    library = site.build("lib/1", "x")
    groups = {}
    for label, version in (("a", "1.0"), ("b", "1.1")):
        ops = site.build(f"ops/{version}", label, library)
        groups[label] = library, ops, site.build("models/1.0", label, ops)
    site.publish(*groups["a"])
    old, new, change = "a", "b", lambda: site.publish(*groups["b"])
    if action == "rollback":
        change()
        old, new, change = "b", "a", lambda: site.run("rollback", "ops")
    root, count = site.prefix.root, len([*Ledger(site.prefix).newest_first()])
    shutil.copytree(root, tmp_path / "start", symlinks=True)
    seen = {}

    def what_users_get():
        paths = sorted(site.prefix.module_path.glob("*/*"))
        state = tuple((p, p.is_symlink(), p.exists() and p.read_text()) for p in paths)
        if state not in seen:
            seen[state] = site.loads("ops", "models")
        return seen[state]

    outcomes = []
    for step in itertools.count():
        was_killed = killed_at(step, change)
        label = new if len([*Ledger(site.prefix).newest_first()]) > count else old
        assert what_users_get() == [f"{label} x", f"{label} {label} x"], step
        site.run("history")
        assert what_users_get() == [f"{label} x", f"{label} {label} x"], step
        assert len(list(root.glob("fp8build/history/publications/*.json"))) == count + (
            label == new
        )
        assert [p for p in site.prefix.module_path.glob("*/*") if p.is_symlink()] == []
        assert all(link.exists() for link in site.prefix.modules.glob("ai/*/*"))
        outcomes.append(label)
        if not was_killed:
            break
        shutil.rmtree(root)
        shutil.copytree(tmp_path / "start", root, symlinks=True)
    assert [label for label, _ in itertools.groupby(outcomes)] == [old, new]
    assert len(seen) > 4

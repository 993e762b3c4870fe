"""Publications, rollbacks and kills, as real Lmod and Environment Modules show them to users.

Mock module files stand in for what eb installs. test_a_year.py has the real ones.
"""

import itertools
import os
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
from fp8build.store.builds import BuildStore
from fp8build.store.ledger import Ledger
from fp8build.store.publish import StagedBuild, publish
from fp8build.store.status import status_of
from fp8build.util.errors import BadInput, Failed
from fp8build.util.records import write_record
from support import content_of, new_shell, write_files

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
        build.record.finished = True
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
    with pytest.raises(Failed, match=f"withdraw models/2.0{SUFFIX} own/1$"):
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

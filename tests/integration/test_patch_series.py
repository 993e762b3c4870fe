"""`patches check --easyconfig`, held against EasyBuild's own patch step."""

import json
import shutil
import subprocess
import sys

import pytest

from support import diff, fits, fp8build, new_shell, write_files

# Prints, for each patch of a recipe, whether EasyBlock.patch_step applies it.
PATCH_STEP = """
import json, logging, os, sys, types
from easybuild.framework.easyblock import EasyBlock
from easybuild.framework.easyconfig.parser import EasyConfigParser
from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.filetools import create_patch_info
from easybuild.tools.options import set_up_configuration

recipe, source = sys.argv[1:]
set_up_configuration(args=["--allow-use-as-root-and-accept-consequences"], silent=True)
block, applied = types.SimpleNamespace(log=logging.getLogger()), {}
for patch in map(create_patch_info, EasyConfigParser(recipe).get_config_dict()["patches"]):
    patch["path"] = os.path.join(os.path.dirname(recipe), patch["name"])
    try:
        EasyBlock.patch_step(block, beginpath=source, patches=[patch])
        applied[patch["name"]] = True
    except EasyBuildError:
        applied[patch["name"]] = False
print(json.dumps(applied))
"""
OLD = "PyTorch-1.13.1-foss-2022a-CUDA-11.7.0.eb"


def by_easybuild(recipe, source):
    command = [sys.executable, "-c", PATCH_STEP, recipe, source]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(said.splitlines()[-1])


def by_fp8build(rows):
    return {row["patch"]: row["status"] in ("applies", "offset", "fuzz") for row in rows}


@pytest.mark.parametrize(
    ("release", "recipe", "applying", "listed", "code"),
    [
        ("1.13.1", OLD, 30, 33, 3),
        pytest.param("2.6.0", "PyTorch-2.6.0-foss-2024a.eb", 47, 51, 3, marks=pytest.mark.long),
    ],
)
def test_upstream_s_series(upstream, sources, tmp_path, release, recipe, applying, listed, code):
    """The rest change submodules, which Debian's archives come without."""
    rows = fits("--easyconfig", upstream / recipe, "--source", sources[release], expect=code)
    new_shell(f"mkdir s && tar xf {sources[release]} -C s --strip-components=1", cwd=tmp_path)
    ours = by_fp8build(rows)
    assert list(ours.items()) == list(by_easybuild(upstream / recipe, tmp_path / "s").items())
    assert (sum(ours.values()), len(ours)) == (applying, listed)
    for name in (name for name in ours if not ours[name]):
        assert "third_party/" in (upstream / name).read_text()
    shutil.rmtree(tmp_path / "s")


def test_a_spoiled_hunk_fails_at_that_hunk(upstream, sources, tmp_path):
    folder = shutil.copytree(upstream, tmp_path / "copy")
    patch = folder / "PyTorch-1.12.1_fix-vsx-loadu.patch"
    hunks = patch.read_text().split("\n@@ ")
    hunks[2] = hunks[2].replace("\n-", "\n-spoiled", 1)
    patch.write_text("\n@@ ".join(hunks))
    rows = fits("--easyconfig", folder / OLD, "--source", sources["1.13.1"], expect=1)
    [row] = [row for row in rows if row["status"] == "fails"]
    assert row["patch"] == patch.name
    file = [line for line in "".join(hunks[:2]).splitlines() if line.startswith("+++ ")][-1]
    number = 1 if file in hunks[1] else 2
    assert row["details"][0].startswith(f"{file.split()[1][2:]}: hunk {number} (line ")
    assert row["details"][1].startswith(f"{patch} does not have the checksum in the recipe")


def toy_recipe(folder, patches, more=""):
    head = "name, version, homepage, description = 'toy', '1.0', '-', '-'\n"
    head += "toolchain = SYSTEM\nsources = [SOURCE_TAR]\n"
    return write_files(folder, {"toy.eb": f"{head}patches = {patches!r}\n{more}"}) / "toy.eb"


def test_order_levels_and_folders_are_easybuild_s(tmp_path):
    files = {
        "s/a.c": "1\n",
        "s/sub/b.c": "1\n",
        "first.patch": diff("a.c", "1\n", "2\n"),
        "second.patch": diff("a.c", "2\n", "3\n"),
        "again.patch": diff("a.c", "2\n", "3\n"),
        "wrong-level.patch": diff("sub/b.c", "1\n", "2\n"),
        "in-sub.patch": diff("b.c", "1\n", "2\n"),
        "c.c": "1\n",
        "on-copy.patch": diff("sub/c.c", "1\n", "2\n"),
        "creates.patch": diff("new.c", "", "1\n"),
        "creates-at-level.patch": diff("new.c", "", "1\n"),
        "loose.patch": diff("a.c", "3 \n", "4\n"),
    }
    patches = [
        *("first.patch", "second.patch", "again.patch", ("wrong-level.patch", 0)),
        *(("in-sub.patch", "sub"), ("c.c", "sub"), "on-copy.patch"),
        *("creates.patch", ("creates-at-level.patch", 1), {"name": "loose.patch", "opts": "-l"}),
    ]
    recipe = toy_recipe(write_files(tmp_path, files), patches)
    ours = by_fp8build(fits("--easyconfig", recipe, "--source", tmp_path / "s", expect=1))
    assert ours == by_easybuild(recipe, tmp_path / "s")
    assert sum(ours.values()) == 7


def test_files_are_found_and_verified_as_eb_does(tmp_path):
    folder = tmp_path / "prefix/sources/t/toy"
    write_files(folder, {"toy/a.c": "1\n", "toy-1.0_fix.patch": diff("a.c", "1\n", "2\n")})
    recipe = toy_recipe(tmp_path, ["%(name)s-%(version)s_fix.patch"])
    assert fits("--easyconfig", recipe, expect=3)[0]["status"] == "no-source"
    new_shell("tar cf toy-1.0.tar toy", cwd=folder)
    assert fits("--easyconfig", recipe)[0]["status"] == "applies"

    toy_recipe(tmp_path, ["lost.patch"])
    assert "is not beside the recipe" in fits("--easyconfig", recipe, expect=1)[0]["details"][0]
    toy_recipe(tmp_path, ["toy-1.0_fix.patch"], f"checksums = ['{'0' * 64}']")
    said = fp8build("patches", "check", "--easyconfig", recipe, expect=1).stderr
    assert "toy-1.0.tar does not have the checksum" in said
    toy_recipe(tmp_path, [{"name": "toy-1.0_fix.patch", "opts": f"-o {tmp_path}/elsewhere"}])
    assert "the option -o" in fp8build("patches", "check", "--easyconfig", recipe, expect=2).stderr

"""The committed recipes, and the command that writes them."""

import ast
import hashlib
import json
import re
import shlex
import shutil

import pytest
from easybuild.framework.easyconfig.easyconfig import resolve_template
from easybuild.framework.easyconfig.parser import EasyConfigParser

from fp8build import easybuild
from fp8build.errors import Failed
from fp8build.host.needs import Lmod
from fp8build.host.tools import HostTools
from fp8build.prefix import Prefix
from fp8build.recipes.render import literal
from fp8build.site.upstream import downloaded_easyconfigs
from support import (
    OLD_ENTRY,
    ROOT,
    WHEEL_ENTRY,
    content_of,
    diff,
    fp8build,
    new_shell,
    toy_matrix,
    toy_source,
    write_files,
)

COMMITTED = sorted((ROOT / "easyconfigs").rglob("*.eb"))
SITE = ROOT / "examples" / "site"
PACKAGE = "easyconfigs/t/toy/toy-1.0-PyTorch-2.14.1-whl.eb"


def check_contrib(prefix, recipes, cwd):
    setup = fp8build("env", "--eb", "--prefix", prefix).stdout
    files = shlex.join(map(str, recipes))
    return new_shell(f"{setup}\neb --prefix {cwd} --check-contrib {files}", cwd=cwd)


def test_the_committed_recipes_are_current():
    assert fp8build("recipes", "--check").stdout == ""


def test_the_committed_recipes_pass_check_contrib(prefix, tmp_path):
    assert len(COMMITTED) == 8
    recipes = [*COMMITTED, SITE / "easyconfigs/p/PyTorch/PyTorch-1.11.0-conda.eb"]
    assert "All contribution checks PASSed" in check_contrib(prefix, recipes, tmp_path)


def test_recipes_and_locks_hold_no_path_and_no_address():
    for path in [*COMMITTED, *(ROOT / "locks").iterdir(), *SITE.glob("*/**/*.*")]:
        text = re.sub(r"^homepage = .*", "", path.read_text(), flags=re.MULTILINE)
        assert re.findall(r"""["' =]/\w+|://""", text) == [], path


@pytest.mark.parametrize(
    "text",
    [
        "100%",
        "%(name)s %%(version)s %s",
        "'\"\\\n'''",
        "é€" * 60,
        "word " * 80,
        "x" * 300 + "%(a)s",
    ],
)
def test_easybuild_reads_a_literal_as_its_text(text):
    source = literal(text)
    assert resolve_template(ast.literal_eval(source), {"name": "?", "version": "?"}) == text
    assert max(map(len, source.splitlines())) < 100


def test_check_notices_each_kind_of_change(tmp_path):
    source = toy_source(tmp_path)
    toy_matrix(tmp_path)
    assert f"missing: {PACKAGE}" in fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert not (tmp_path / "easyconfigs").exists()
    fp8build("recipes", cwd=tmp_path)
    assert fp8build("recipes", cwd=tmp_path).stdout == ""

    write_files(source, {"toy/__init__.py": "VALUE = 2"})
    stale = fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert stale == "stale: easyconfigs/t/toy/checksums.json\n"

    toy_matrix(tmp_path, version="2.0")
    assert f"left over: {PACKAGE}" in fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert f"removed: {PACKAGE}" in fp8build("recipes", cwd=tmp_path).stdout
    fp8build("recipes", "--check", cwd=tmp_path)


def test_a_site_s_own_files_are_kept(tmp_path):
    toy_source(tmp_path)
    toy_matrix(tmp_path)
    own = {"toy-0.9.eb": "name = 'toy'", "checksums.json": '{"toy-0.9.tar": "ab"}'}
    folder = write_files(tmp_path / "easyconfigs/t/toy", own)
    fp8build("recipes", cwd=tmp_path)
    assert (folder / "toy-0.9.eb").read_text() == "name = 'toy'"
    assert list(json.loads((folder / "checksums.json").read_text())) == [
        "toy-0.9.tar",
        "toy-1.0.tar",
    ]

    (tmp_path / PACKAGE).write_text("# by hand")
    assert "was not written by fp8build" in fp8build("recipes", cwd=tmp_path, expect=2).stderr
    assert (tmp_path / PACKAGE).read_text() == "# by hand"


def test_a_matrix_inside_its_source_settles(tmp_path):
    source = toy_source(tmp_path)
    toy_matrix(source, source=".")
    assert "wrote: locks/torch-2.14.1" in fp8build("recipes", cwd=source).stdout
    assert fp8build("recipes", "--check", cwd=source).stdout == ""


def test_long_text_still_passes_check_contrib(prefix, tmp_path):
    toy_source(tmp_path, files={"setup.cfg": "[metadata]\ndescription = " + "Très long. " * 30})
    rest = f'[package.env]\nFLAGS = "{"-Wall " * 40}"\n{WHEEL_ENTRY}'
    toy_matrix(tmp_path, rest, sanity=["echo " + "'quoted' " * 30])
    fp8build("recipes", cwd=tmp_path)
    assert "All contribution checks PASSed" in check_contrib(prefix, [PACKAGE], tmp_path)


def test_two_packages_share_a_folder(tmp_path):
    toy_source(tmp_path)
    toy_matrix(tmp_path, OLD_ENTRY, name="other").rename(tmp_path / "other.toml")
    toy_matrix(tmp_path)
    for more in ([], ["--check"]):
        for matrix in ("other.toml", "matrix.toml"):
            assert (
                "removed" not in fp8build("recipes", "--matrix", matrix, *more, cwd=tmp_path).stdout
            )


def test_a_package_s_patch_goes_to_the_recipe_that_it_changes(prefix, tmp_path):
    toy_source(tmp_path, files={"in/core/CMakeLists.txt": "a\n"})
    core = diff("in/core/CMakeLists.txt", "a\n", "b\n")
    toy = diff("toy/__init__.py", "VALUE = 1\n", "VALUE = 2\n")
    write_files(tmp_path, {"core.patch": core, "toy.patch": toy, "both.patch": core + toy})
    rest = f'[[package.libraries]]\nname = "core"\nsource = "in/core"\n{WHEEL_ENTRY}'
    toy_matrix(tmp_path, rest, patches=["core.patch", "toy.patch"])
    fp8build("recipes", cwd=tmp_path)
    assert "('core.patch', 3)," in (tmp_path / "easyconfigs/c/core/core-1.0.eb").read_text()
    assert "patches = [\n    ('toy.patch', 1),\n]" in (tmp_path / PACKAGE).read_text()
    assert "All contribution checks PASSed" in check_contrib(prefix, [PACKAGE], tmp_path)
    toy_matrix(tmp_path, rest, patches=["both.patch"])
    assert "Split it" in fp8build("recipes", cwd=tmp_path, expect=2).stderr


def test_export_writes_for_current_toolchains_with_checksums_and_patches(tmp_path):
    toy_source(tmp_path)
    shutil.copytree(SITE / "locks", tmp_path / "locks")
    write_files(tmp_path, {"toy-1.0_fix.patch": diff("toy/__init__.py", "VALUE = 1\n", "V = 2\n")})
    names = ("1.13.1-foss-2022a-CUDA-11.7.0", "2.7.1-foss-2024a-CUDA-12.6.0")
    entries = [f'[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "PyTorch-{n}.eb"\n' for n in names]
    toy_matrix(tmp_path, "".join([*entries, WHEEL_ENTRY]), patches=["toy-1.0_fix.patch"])

    said = fp8build("recipes", "--export", "out", "--offline", cwd=tmp_path).stderr

    assert re.findall(r"(\S+) is left out", said) == ["1.13.1", "2.14.1"]
    patch, recipe = sorted(content_of(tmp_path / "out"), reverse=True)
    assert recipe == tmp_path / "out/t/toy/toy-1.0-foss-2024a-PyTorch-2.7.1-CUDA-12.6.0.eb"
    keys = EasyConfigParser(str(recipe)).get_config_dict()
    assert keys["checksums"][1] == {patch.name: hashlib.sha256(patch.read_bytes()).hexdigest()}
    assert [item[:3] for item in keys["dependencies"]] == [
        ("Python", "3.12.3"),
        ("CUDA", "12.6.0", ""),
        ("PyTorch", "2.7.1", "-CUDA-12.6.0"),
    ]
    assert "builddependencies" not in keys
    assert not (tmp_path / "easyconfigs").exists()
    nothing = fp8build("recipes", "--export", "x", "--pytorch", "1.13", cwd=tmp_path, expect=2)
    assert "no entry is one for upstream" in nothing.stderr


@pytest.mark.long
def test_exported_and_bundled_recipes_pass_upstream_s_checks(tmp_path):
    own = ROOT / "examples/torch-scatter/matrix.toml"
    entry = (
        '[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "PyTorch-2.7.1-foss-2024a-CUDA-12.6.0.eb"'
    )
    write_files(tmp_path, {"matrix.toml": own.read_text().partition("[[pytorch]]")[0] + entry})
    for path in (SITE / "matrix.toml", tmp_path / "matrix.toml"):
        fp8build("recipes", "--matrix", path, "--export", tmp_path / "out")
    recipes = sorted((tmp_path / "out").rglob("*.eb"))
    assert len(recipes) == 12
    tree = Prefix.at(tmp_path / "prefix")
    robot = [tmp_path / "out", downloaded_easyconfigs(tree, easybuild.version())]
    eb = easybuild.Query(tree, robot, HostTools(tree).require(Lmod()).program)
    assert {path.name for path in recipes} < set(eb.resolve(recipes))
    eb.check_contrib(recipes)
    recipes[0].write_text(recipes[0].read_text().replace("checksums =", "local_sums ="))
    with pytest.raises(Failed, match="check-contrib fails"):
        eb.check_contrib(recipes[:1])

"""The committed recipes, and the command that writes them."""

import ast
import hashlib
import json
import re
import shutil

import pytest
from easybuild.framework.easyconfig.easyconfig import resolve_template
from easybuild.framework.easyconfig.parser import EasyConfigParser

from fp8build.build import committed
from fp8build.build.export import for_upstream, select
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes import seal
from fp8build.recipes.render import literal
from fp8build.util.errors import BadInput
from support import (
    OLD_ENTRY,
    ROOT,
    WHEEL_ENTRY,
    content_of,
    diff,
    fp8build,
    toy_matrix,
    toy_source,
    write_files,
)

COMMITTED = sorted((ROOT / "easyconfigs").rglob("*.eb"))


PACKAGE = "easyconfigs/t/toy/toy-1.0-PyTorch-2.14.1-whl.eb"


def test_the_committed_recipes_are_current():
    assert fp8build("recipes", "--check").stdout == ""


def test_recipes_and_locks_hold_no_path_and_no_address():
    for path in [*COMMITTED, *ROOT.glob("locks/*"), *ROOT.glob("ci/locks/*")]:
        text = re.sub(r"^homepage = .*", "", path.read_text(), flags=re.MULTILINE)
        text = re.sub(r'(?s)local_wrap = r""".*?"""', "", text)  # it looks in the usual places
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


def update(folder, **package):
    matrix = load_matrix(toy_matrix(folder, **package))
    return committed.update(matrix, HostTools(Prefix.at(folder / "prefix"), offline=True))


def unseal(folder):
    """Leave the recipes as 9047ba8 wrote them."""
    for path in folder.rglob("*.eb"):
        if path.parent.name in ("GCC", "Python"):
            path.unlink()
            continue
        text = re.sub(r'(?s)\nusage = """.*?"""\n', "", seal.body_of(path.read_text()))
        text = text.partition("\n# Checks the installed")
        path.write_text(text[0] + (text[1] and "\nmoduleclass = 'ai'\n"))


@pytest.mark.parametrize("is_sealed", [True, False])
def test_an_edited_recipe_is_neither_replaced_nor_removed(tmp_path, is_sealed):
    toy_source(tmp_path)
    update(tmp_path)
    if not is_sealed:
        unseal(tmp_path)
    recipe = tmp_path / PACKAGE
    text, sums = recipe.read_text(), recipe.with_name("checksums.json")
    copies = {
        recipe.with_name("toy-1.1-PyTorch-2.14.1-whl.eb"): text.replace("'1.0'", "'1.1'"),
        recipe.with_name("toy-1.0-PyTorch-2.14.1-whl-debug.eb"): text,
    }
    for path, copy in copies.items():
        path.write_text(copy)
    sums.write_text(json.dumps({**json.loads(sums.read_text()), "mine.patch": "ab"}))
    recipe.write_text(text.replace("(none)", "ours"))
    before = content_of(tmp_path / "easyconfigs")

    with pytest.raises(BadInput, match=f"{PACKAGE} was not written by fp8build as it is now"):
        update(tmp_path, sanity=["true"])
    assert content_of(tmp_path / "easyconfigs") == before
    recipe.write_text(text)
    assert recipe not in update(tmp_path) or not is_sealed
    assert update(tmp_path, sanity=["true"]) == {recipe: "wrote"}
    assert {path: path.read_text() for path in copies} == copies
    assert "mine.patch" in sums.read_text()


def test_unedited_recipes_of_the_first_release_are_updated(tmp_path):
    toy_source(tmp_path, files={"second.py": ""})
    update(tmp_path)
    unseal(tmp_path)
    assert update(tmp_path)[tmp_path / PACKAGE] == "wrote"
    unseal(tmp_path)
    assert update(tmp_path, version="2.0")[tmp_path / PACKAGE] == "removed"


def test_an_edited_export_is_not_replaced(tmp_path):
    def export(value):
        patch = diff("toy/__init__.py", "VALUE = 1\n", f"VALUE = {value}\n")
        matrix = load_matrix(write_files(tmp_path, {"a.patch": patch}) / "matrix.toml")
        tools = HostTools(Prefix.at(tmp_path / "prefix"), offline=True)
        return for_upstream(matrix, select(matrix, tools.prefix, (), ()), tools, tmp_path / "out")

    toy_source(tmp_path)
    shutil.copytree(ROOT / "ci/locks", tmp_path / "locks")
    entry = 'from = "easyconfig"\neasyconfig = "PyTorch-2.7.1-foss-2024a-CUDA-12.6.0.eb"'
    toy_matrix(tmp_path, f"[[pytorch]]\n{entry}", patches=["a.patch"])
    export(2)
    for path in export(3):
        text = path.read_text()
        path.write_text(f"# by hand\n{text}")
        before = content_of(tmp_path / "out")
        with pytest.raises(BadInput, match=f"{path.name} was not written by fp8build"):
            export(4)
        assert content_of(tmp_path / "out") == before
        path.write_text(text)
    assert "VALUE = 3" in text


def test_a_matrix_inside_its_source_settles(tmp_path):
    source = toy_source(tmp_path)
    toy_matrix(source, source=".")
    assert "wrote: locks/torch-2.14.1" in fp8build("recipes", cwd=source).stdout
    assert fp8build("recipes", "--check", cwd=source).stdout == ""


def test_two_packages_share_a_folder(tmp_path):
    toy_source(tmp_path)
    toy_matrix(tmp_path, OLD_ENTRY, name="other").rename(tmp_path / "other.toml")
    toy_matrix(tmp_path)
    for more in ([], ["--check"]):
        for matrix in ("other.toml", "matrix.toml"):
            assert (
                "removed" not in fp8build("recipes", "--matrix", matrix, *more, cwd=tmp_path).stdout
            )


def test_export_writes_for_current_toolchains_with_checksums_and_patches(tmp_path):
    toy_source(tmp_path)
    shutil.copytree(ROOT / "ci/locks", tmp_path / "locks")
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
    assert "PyTorch/1.13.1-foss-2022a-CUDA-11.7.0 is not amended" in said
    nothing = fp8build("recipes", "--export", "x", "--pytorch", "2.14", cwd=tmp_path, expect=2)
    assert "no entry is one for upstream" in nothing.stderr


def test_each_cell_of_the_a100_and_h100_matrix_can_work():
    matrix = ["--matrix", ROOT / "ci/matrix.toml"]
    said = fp8build("doctor", *matrix, env={"PATH": "/nonexistent"}, expect=1).stderr
    assert "has no Slurm" in said
    assert "matrix.toml:" not in said

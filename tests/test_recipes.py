"""The committed recipes, and the command that writes them."""

import ast
import json
import re
import shlex

import pytest
from easybuild.framework.easyconfig.easyconfig import resolve_template

from fp8build.recipes.render import literal
from support import (
    OLD_ENTRY,
    ROOT,
    WHEEL_ENTRY,
    fp8build,
    new_shell,
    toy_matrix,
    toy_source,
    write_files,
)

COMMITTED = sorted((ROOT / "easyconfigs").rglob("*.eb"))
PACKAGE = "easyconfigs/t/toy/toy-1.0-PyTorch-2.14.1-whl.eb"


def check_contrib(prefix, recipes, cwd):
    setup = fp8build("env", "--eb", "--prefix", prefix).stdout
    files = shlex.join(map(str, recipes))
    return new_shell(f"{setup}\neb --prefix {cwd} --check-contrib {files}", cwd=cwd)


def test_the_committed_recipes_are_current():
    assert fp8build("recipes", "--check").stdout == ""


def test_the_committed_recipes_pass_check_contrib(prefix, tmp_path):
    assert len(COMMITTED) == 8
    assert "All contribution checks PASSed" in check_contrib(prefix, COMMITTED, tmp_path)


def test_recipes_and_locks_hold_no_path_and_no_address():
    for path in [*COMMITTED, *(ROOT / "locks").iterdir()]:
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

"""`patches check` on patches as people make them."""

import gzip
import shutil

import pytest
from packaging.specifiers import SpecifierSet

from fp8build.patches import catalog
from fp8build.patches.check import check
from fp8build.patches.levels import candidates
from fp8build.patches.port.patch import port_file
from fp8build.patches.releases import to_try
from fp8build.patches.snapshot import open_source
from fp8build.sources.diff import parse_patch, read_patch
from fp8build.util.errors import BadInput
from support import (
    SAMPLES,
    content_of,
    diff,
    fits,
    fp8build,
    new_shell,
    write_files,
)

LINES = "".join(f"int line{number} = {number};\n" for number in range(20))
CHANGED = LINES.replace("line10 = 10", "line10 = 0")
OLD = {
    "src/a.c": LINES,
    "src/gone.c": "int gone;\n",
    "src/from.c": LINES.upper(),
    "end.c": "int x;",
}
EDITS = {
    "change": "sed -i 's/line10 = 10/line10 = 0/' src/a.c",
    "new": "mkdir src/sub; echo 'int born;' > src/sub/new.c",
    "odd names": "echo 'int born;' | tee 'src/a b.c' > src/é.c",
    "delete": "rm src/gone.c",
    "rename": "mv src/from.c src/to.c",
    "rename and change": "mv src/from.c src/to.c; sed -i s/LINE3/three/ src/to.c",
    "no final newline": "printf 'int y;' > end.c",
    "adds a final newline": "echo >> end.c",
}
GIT = "git -c user.name=A -c user.email=a@example.org"
COMMITS = (
    f"git init -q; git --work-tree=old add -A; {GIT} commit -qm old; git --work-tree=new add -A"
)
MAKERS = {
    "git diff": f"{COMMITS}; git diff --cached -M",
    "level 0": f"{COMMITS}; git diff --cached -M --no-prefix",
    "format-patch": f"{COMMITS}; {GIT} commit -qm 'Fix\n\n--- it'; git format-patch -M -1 --stdout",
    "diff -ruN": "echo 'Some text.\n+++ more'; ! diff -ruN old new",
    "level 3": "mkdir -p x/y; cp -r old new x/y; ! diff -ruN x/y/old x/y/new",
}


def status(patch, source):
    patch = read_patch(patch)
    return check(patch, open_source(source).read(candidates(patch)))


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("edit", [*EDITS, "all"])
def test_patches_as_people_make_them(tmp_path, maker, edit):
    old = write_files(tmp_path / "old", OLD)
    new = shutil.copytree(old, tmp_path / "new")
    every = "; ".join(EDITS[name] for name in EDITS if name != "rename")
    new_shell(EDITS.get(edit, every), cwd=new)
    patch = tmp_path / "it.patch"
    patch.write_text(new_shell(MAKERS[maker], cwd=tmp_path))
    before = content_of(tmp_path)

    fit = status(patch, old)

    assert (fit.status, fit.details) == ("applies", [])
    files = dict(open_source(old).read(OLD).files)
    fit.apply_to(files)
    assert {new / name: file.content for name, file in files.items()} == content_of(new)
    assert status(patch, new).status == "upstream"
    assert content_of(tmp_path) == before
    port_file(read_patch(patch), old, tmp_path / "ported.patch")
    assert status(tmp_path / "ported.patch", old).after == fit.after


@pytest.mark.parametrize(
    ("source", "expected", "code"),
    [
        (LINES, "applies", 0),
        ("// more\n" + LINES, "offset", 0),
        (LINES.replace("line7", "other"), "fuzz", 0),
        (LINES.replace("line10 = 10", "line10 = 11"), "fails", 1),
        (LINES.replace(" = ", "="), "fails", 1),
        (CHANGED, "upstream", 1),
        (CHANGED.replace(" = ", "="), "upstream", 1),
        (None, "fails", 1),
    ],
)
def test_each_status_and_its_exit_code(tmp_path, source, expected, code):
    files = {"it.patch": diff("a.c", LINES, CHANGED), "s/a.c" if source else "s/b.c": source or ""}
    write_files(tmp_path, files)
    [row] = fits("it.patch", "--source", "s", cwd=tmp_path, expect=code)
    assert (row["patch"], row["source"], row["status"]) == ("it.patch", "s", expected)
    assert not (tmp_path / "prefix").exists()


def test_half_a_fix_is_not_upstream(tmp_path):
    both = CHANGED.replace("line0 = 0", "line0 = 1")
    write_files(tmp_path, {"it.patch": diff("a.c", LINES, both), "s/a.c": CHANGED})
    fit = status(tmp_path / "it.patch", tmp_path / "s")
    assert (fit.status, fit.details) == ("fails", ["a.c: hunk 2 (line 8) does not match"])


def test_each_file_is_checked_alone(tmp_path):
    patch = diff("a.c", LINES, CHANGED)
    write_files(tmp_path, {"1.patch": patch, "2.patch": patch, "s/a.c": LINES})
    rows = fits("1.patch", "2.patch", "--source", "s", cwd=tmp_path)
    assert [row["status"] for row in rows] == ["applies", "applies"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("crlf.patch", lambda text: text.replace("\n", "\r\n").encode()),
        ("latin.patch", lambda text: b"Von J\xfcrgen\n" + text.encode()),
        ("stripped.patch", lambda text: text.replace("\n \n", "\n\n").encode()),
        ("packed.patch.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_patches_as_editors_save_them(tmp_path, name, saved):
    old, new = (text.replace("int line9 = 9;", "") for text in (LINES, CHANGED))
    (tmp_path / name).write_bytes(saved(diff("a.c", old, new)))
    assert status(tmp_path / name, write_files(tmp_path / "s", {"a.c": old})).status == "applies"
    write_files(tmp_path / "s", {"a.c": old.replace(" = ", "=")})
    port_file(read_patch(tmp_path / name), tmp_path / "s", tmp_path / "new.patch")
    after = status(tmp_path / "new.patch", tmp_path / "s").after["a.c"].content.decode()
    assert after.replace(" ", "") == new.replace(" ", "")


def test_a_context_diff_is_checked(tmp_path):
    write_files(tmp_path, {"old/a.c": LINES, "new/a.c": CHANGED})
    new_shell("! diff -rc old new > it.patch", cwd=tmp_path)
    assert status(tmp_path / "it.patch", tmp_path / "old").status == "applies"


@pytest.mark.parametrize(
    "pack", ["tar czf s.tgz s", "tar cJf s.txz -C s .", "tar cf s.tar -C s src"]
)
def test_archives_with_and_without_a_top_folder(tmp_path, pack):
    write_files(tmp_path, {"s/src/a.c": LINES, "it.patch": diff("src/a.c", LINES, CHANGED)})
    new_shell(pack, cwd=tmp_path)
    assert status(tmp_path / "it.patch", tmp_path / pack.split()[2]).status == "applies"


def test_a_patch_reaches_nothing_outside(tmp_path):
    outside = write_files(tmp_path, {"outside.c": LINES, "s/a.c": LINES}) / "outside.c"
    (tmp_path / "s" / "link.c").symlink_to(outside)
    for name in ("../outside.c", f"..{outside}", "link.c"):
        write_files(tmp_path, {"it.patch": diff(name, LINES, CHANGED)})
        expected = "applies" if name == "link.c" else "fails"
        assert status(tmp_path / "it.patch", tmp_path / "s").status == expected
    assert outside.read_text() == LINES


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["none.patch", "--source", "s"], "none.patch: No such file"),
        (["s/a.c", "--source", "s"], "there is no diff in it"),
        (["it.patch", "--source", "none"], "none: there is no such file or folder"),
        (["it.patch", "--source", "it.patch"], "is not a whole tar or zip archive"),
        (["it.patch"], "Give --source, --pytorch or a matrix"),
        (["--pytorch", "new"], "is not a version"),
        (["--easyconfig", "s/a.c"], "EasyBuild cannot read it"),
    ],
)
def test_bad_input(tmp_path, arguments, said):
    write_files(tmp_path, {"s/a.c": LINES, "it.patch": diff("a.c", LINES, CHANGED)})
    assert said in fp8build("patches", "check", *arguments, cwd=tmp_path, expect=2).stderr


def test_a_cut_patch_does_not_pass(tmp_path):
    text = diff("a.c", LINES, CHANGED)
    snapshot = open_source(write_files(tmp_path, {"a.c": LINES})).read(["a.c"])
    for end in ("@@", "-int line10", "+int line10"):
        cut = parse_patch(tmp_path / "it.patch", text[: text.index(end)].encode())
        assert (check(cut, snapshot).status, check(cut, snapshot).portable) == ("fails", False)


def test_no_source_is_exit_3(tmp_path):
    rows = fits("--offline", cwd=tmp_path, expect=3)
    assert {row["status"] for row in rows} == {"no-source"}
    assert "Put pytorch-v1.10.2.tar.gz into" in rows[0]["details"][1]


@pytest.mark.parametrize(
    ("range", "expected"),
    [
        ("==2.1.1", ["2.1.0", "2.1.1", "2.1.2"]),
        (">=2.13", ["2.12.1", "2.13.0", "2.14.1"]),
        (">=2.3,<2.5,!=2.4.0", ["2.2.2", "2.3.1", "2.4.0", "2.4.1", "2.5.0"]),
    ],
)
def test_the_releases_in_and_round_a_range(range, expected):
    assert to_try(SpecifierSet(range)) == expected


def sample_catalog(folder, old="", new=""):
    files = {"PyTorch-2.1.0_sample.patch": diff("torch/a.py", "a\n", "b\n"), "reproduce.py": ""}
    text = (SAMPLES / "patches-1.toml").read_text().replace(old, new)
    return write_files(folder, {**files, "patches.toml": text}) / "patches.toml"


def test_a_catalog_of_format_1_opens_whole(tmp_path):
    [fix] = catalog.read_catalog(sample_catalog(tmp_path))
    assert fix.table.model_fields_set == set(catalog.PatchTable.model_fields)
    assert (fix.paths, "2.2.2" in fix.range, fix.is_python) == (["torch/a.py"], True, True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("format = 1", "format = 2", "Upgrade fp8build"),
        ("found_by", "foundby", "Did you mean found_by?"),
        (">=2.1,<2.3", "2.1 to 2.3", "pytorch (entry 1): '2.1 to 2.3' is not a version"),
        ('0_sample.patch"', '0_other.patch"', "No such file"),
        ('0_sample.patch"', '0 $(id).patch"', "EasyBuild cannot use the name"),
        ("reproduce.py", "none.py", "none.py is not a file"),
        ("level = 1", "level = 9", "the patch names no file"),
    ],
)
def test_mistakes_in_a_catalog(tmp_path, old, new, said):
    with pytest.raises(BadInput) as error:
        catalog.read_catalog(sample_catalog(tmp_path, old, new))
    assert said in str(error.value)


GUARDED = "void f() {\n  a();\n  if (p) use(p);\n  b();\n}\n"
PLAIN = GUARDED.replace("if (p) ", "")


@pytest.mark.parametrize(
    ("path", "old", "new", "source"),
    [
        ("a.c", PLAIN, GUARDED, PLAIN.replace("(p)", "( p )") + GUARDED),
        ("a.c", PLAIN, GUARDED, PLAIN.replace("a()", "other()").replace("b()", "c()") + GUARDED),
        (
            "a.py",
            "if x:\n  a()\nb()\n",
            "if x:\n  a()\nc()\nb()\n",
            "if x:\n    a()\n    c()\nb( )\n",
        ),
        ("a.py", "a()\nbad()\n", "a()\n", "a()\nbad(1)\n"),
    ],
    ids=["a mended twin", "a twin, and new context", "in another block", "not deleted"],
)
def test_what_only_looks_mended_is_not_upstream(tmp_path, path, old, new, source):
    write_files(tmp_path, {"it.patch": diff(path, old, new), f"s/{path}": source})
    assert status(tmp_path / "it.patch", tmp_path / "s").status in ("fails", "fuzz")

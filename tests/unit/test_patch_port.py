"""`patches port`, against real formatters."""

import ast
import random
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from pygments.lexers import CppLexer
from pygments.token import Comment

from fp8build.errors import Failed
from fp8build.patches.diff import parse_patch, read_patch
from fp8build.patches.port import port
from fp8build.patches.source import of_tree, open_source
from fp8build.sources.tree import File
from support import (
    FP16,
    HOPPER,
    PREPACK,
    ROOT,
    content_of,
    diff,
    fits,
    fp8build,
    new_shell,
    write_files,
)

BIN = Path(sys.executable).parent
EXTENSION = "torch/utils/cpp_extension.py"


@pytest.fixture(scope="module")
def real(sources):
    files = open_source(sources["1.13.1"]).read([PREPACK, EXTENSION]).files
    return {name: file.content.decode() for name, file in files.items()}


def piped(command, text):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def clang_format(text, style):
    # These would add or move tokens, which is more than a layout.
    same_tokens = "SortIncludes: false, BreakStringLiterals: false, FixNamespaceComments: false"
    return piped([BIN / "clang-format", f"--style={{BasedOnStyle: {style}, {same_tokens}}}"], text)


def ruff_format(text):
    return piped([BIN / "ruff", "format", "--isolated", "--line-length=60", "-"], text)


def cpp_tokens(text):
    """By another lexer than port's."""
    comments = (Comment.Single, Comment.Multiline)
    parts = [
        value.replace("//", " ").replace("*", " ") if kind in comments else value
        for kind, value in CppLexer().get_tokens(text)
    ]
    return re.findall(r"\w+|\S", "".join(parts).replace("//", " "))


def patched(folder, path, patch):
    new_shell(f"patch -p1 --fuzz=0 --no-backup-if-mismatch -i {patch}", cwd=folder)
    return (folder / path).read_text()


def moved(path, old, new, target, context=3):
    """`target`, after the change from `old` to `new` was ported onto it."""
    patch = parse_patch(Path("it.patch"), diff(path, old, new, context).encode())
    text = textwrap.dedent(target) if "\r" not in target else target
    result = port(patch, of_tree({path: File(text.encode(), False)}), 1).patch
    for hunk in result.sections[0].hunks[::-1] if result.sections else ():
        lines = text.splitlines(keepends=True)
        lines[hunk.line - 1 : hunk.line - 1 + len(hunk.old.splitlines())] = [hunk.new]
        text = "".join(lines)
    return text


@pytest.mark.parametrize("style", ["LLVM", "GNU", "Microsoft"])
def test_the_fp16_patch_survives_clang_format(real, tmp_path, style):
    reformatted = clang_format(real[PREPACK], style)
    source, output = (
        write_files(tmp_path / "source", {PREPACK: reformatted}),
        tmp_path / "new.patch",
    )
    [row] = fits(FP16, "--source", source, expect=1)
    assert row["status"] == "fails"
    assert row["details"][0].startswith(f"{PREPACK}: hunk 1 ")
    assert "patches port can move it" in row["details"][1]

    shown = fp8build("patches", "port", FP16, "--onto", source, "--output", output).stdout

    assert re.match(rf"{PREPACK}: hunk 1, line 254 -> \d+: reformatted", shown)
    assert output.read_text().partition("@@")[0] == FP16.read_text().partition("@@")[0]
    assert content_of(source) == {source / PREPACK: reformatted.encode()}
    result = patched(source, PREPACK, output)
    original = patched(write_files(tmp_path / "original", {PREPACK: real[PREPACK]}), PREPACK, FP16)
    assert cpp_tokens(result) == cpp_tokens(original) != cpp_tokens(reformatted)
    added = [line for line in result.splitlines() if line not in reformatted.splitlines()]
    indent = re.search(r"\n( *)constexpr float kEpsilon", reformatted)[1]
    assert len(added) == 3
    assert all(re.match(rf"{indent}\S", line) for line in added)


def test_a_python_patch_survives_ruff(real, tmp_path):
    source = write_files(tmp_path / "source", {EXTENSION: ruff_format(real[EXTENSION])})
    assert fits(HOPPER, "--source", source, expect=1)[0]["status"] == "fails"
    fp8build("patches", "port", HOPPER, "--onto", source, "--output", tmp_path / "new.patch")
    original = patched(write_files(tmp_path, {EXTENSION: real[EXTENSION]}), EXTENSION, HOPPER)
    assert ruff_format(patched(source, EXTENSION, tmp_path / "new.patch")) == ruff_format(original)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text.replace("1e-8f", "1e-7f"), "the code itself has changed"),
        (lambda text: text.replace("Float).data_ptr", "Double).data_ptr"), "the code itself"),
        (lambda text: text + text, "it matches 2 places, at lines"),
    ],
)
def test_port_refuses_and_names_the_hunk(real, tmp_path, change, said):
    source = write_files(tmp_path / "source", {PREPACK: change(clang_format(real[PREPACK], "GNU"))})
    arguments = ["patches", "port", FP16, "--onto", source, "--output", tmp_path / "new.patch"]
    assert f"{PREPACK}: hunk 1 (line 254): {said}" in fp8build(*arguments, expect=1).stderr
    assert not (tmp_path / "new.patch").exists()


def test_port_overwrites_neither_the_patch_nor_the_source(real, tmp_path):
    source = write_files(tmp_path / "source", {PREPACK: "\n" + real[PREPACK]})
    patch = Path(shutil.copy(FP16, tmp_path))
    (tmp_path / "link").symlink_to(patch)
    before = content_of(tmp_path)
    for output in (patch, tmp_path / "link", source / PREPACK, source):
        fp8build("patches", "port", patch, "--onto", source, "--output", output, expect=2)
    assert content_of(tmp_path) == before


@pytest.mark.parametrize(
    ("path", "old", "new", "target", "expected"),
    [
        pytest.param(
            "a.c", "f(a, b);\n", "f(a, c);\n", "f (a,   b) ;\n", "f (a,   c) ;\n", id="spacing"
        ),
        pytest.param(
            "a.c",
            "void f() {\n  a();\n}\n",
            "void f() {\n  a();\n  if (x) {\n    b();\n  }\n}\n",
            "void f()\n{\n\ta();\n}\n",
            "void f()\n{\n\ta();\n\tif (x) {\n\t\tb();\n\t}\n}\n",
            id="tabs",
        ),
        pytest.param(
            "a.c",
            "void f() {\n  a();\n}\n",
            "void f() {\n#ifdef X\n  a();\n#endif\n}\n",
            "void f() { a(); }\n",
            "void f() {\n#ifdef X\n  a();\n#endif\n}\n",
            id="preprocessor",
        ),
        pytest.param(
            "a.c",
            "a();\nb();\n",
            "a(); // why\nb();\n",
            "a(); b();\n",
            "a(); // why\nb();\n",
            id="a comment hides no code",
        ),
        pytest.param(
            "a.c",
            "// one two three\na();\n",
            "// one 2 three\nb();\n",
            "// one\n// two three\na();\n",
            "// one\n// 2 three\nb();\n",
            id="rewrapped comment",
        ),
        pytest.param(
            "a.c",
            "// old words\na(1);\nb();\n",
            "// old words\na(2);\nb();\n",
            "/* new */\na(1); // own\nb();\n",
            "/* new */\na(2); // own\nb();\n",
            id="other comments",
        ),
        pytest.param(
            "a.c", "a();\n", "#include <x>\na();\n", "a ();\n", "#include <x>\na ();\n", id="top"
        ),
        pytest.param("a.c", "a();\n", "a();\nb();\n", "a ();\n", "a ();\nb();\n", id="end"),
        pytest.param(
            "a.c",
            "a();\nb();\n",
            "a();\nc();\nb();\n",
            "a ();\r\nb ();\r\n",
            "a ();\r\nc ();\r\nb ();\r\n",
            id="CRLF",
        ),
        pytest.param(
            "a.py",
            "x = ['a', 'b']\n",
            "x = ['a', 'b', 'c']\n",
            'x = [\n    "a",\n    "b",\n]\n',
            'x = [\n    "a",\n    "b", \'c\',\n]\n',
            id="quotes and commas",
        ),
        pytest.param(
            "a.py",
            "def f():\n  a()\n  b()\n",
            "def f():\n  if x:\n    a()\n  b()\n",
            "def f():\n    a()\n    b()\n",
            "def f():\n    if x:\n        a()\n    b()\n",
            id="Python's indentation",
        ),
        pytest.param(
            "a.py",
            "if x:\n  a()\nb()\n",
            "if x:\n  a()\n  b()\n",
            "if x:\n    a()\nb()\n",
            "if x:\n    a()\n    b()\n",
            id="only indentation changes",
        ),
    ],
)
def test_the_target_keeps_its_layout(path, old, new, target, expected):
    assert moved(path, old, new, target) == expected


@pytest.mark.parametrize(
    ("path", "old", "new", "target", "said"),
    [
        ("a.c", 'f("a b");\n', 'g("a b");\n', 'f("a  b");\n', "has changed"),
        ("a.c", "x = a - -b;\n", "y = a - -b;\n", "x = a--b;\n", "has changed"),
        ("a.c", "f(1);\n", "f(2);\n", "// f(1);\n", "has changed"),
        ("a.c", "a();\n", "a();\nb();\n", "a ();\nb ();\n", "already has this change"),
        ("a.py", "if x:\n a()\n b(1)\n", "if x:\n a()\n b(2)\n", "if x:\n a()\nb(1)\n", "nested"),
    ],
)
def test_a_difference_in_meaning_is_no_layout(path, old, new, target, said):
    with pytest.raises(Failed, match=said):
        moved(path, old, new, target)


def random_edit(text, rng):
    """Deletes, doubles, changes or comments on some lines that are whole statements."""
    lines = text.splitlines(keepends=True)
    whole = r" +\w[^#/\"']*(;|\))\n"
    places = [n for n, line in enumerate(lines) if re.fullmatch(whole, line)]
    places = [n for n in places if lines[n].count("(") == lines[n].count(")")]
    for n in rng.sample(places, 3):
        line = lines[n]
        indent, mark = re.match(" +", line)[0], "//" if line.endswith(";\n") else "#"
        renamed = re.sub(r"\w+(?=\()", "other", line, count=1)
        lines[n] = rng.choice(["", line + renamed, renamed, f"{indent}{mark} a note\n{renamed}"])
    return "".join(lines)


@pytest.mark.parametrize("path", [PREPACK, EXTENSION])
def test_a_port_is_right_or_refused(real, path):
    rng, text = random.Random(4), real[path]
    if path == EXTENSION:
        text = text[text.index("def _get_cuda_arch_flags") : text.index("def _write_ninja_file(")]
        targets, meaning = [ruff_format(text)], lambda code: ast.dump(ast.parse(ruff_format(code)))
    else:
        targets = [clang_format(text, style) for style in ("Google", "GNU", "WebKit", "Mozilla")]
        meaning = cpp_tokens
    tried = ported = 0
    while tried < 40:
        new = random_edit(text, rng)
        try:
            expected = meaning(new)
        except subprocess.CalledProcessError:  # the edit broke the program
            continue
        tried += new != text
        try:
            result = moved(path, text, new, rng.choice(targets)) if new != text else None
        except Failed:
            continue
        ported += bool(result)
        assert result is None or meaning(result) == expected
    assert ported >= 20


@pytest.mark.parametrize("seed", range(4))
def test_a_port_follows_any_layout_and_never_guesses(seed):
    """Every statement is unique, so each port must succeed, until one is changed or doubled."""
    rng = random.Random(seed)

    def laid_out(statements):
        tokens = re.findall(r"\w+|\S", " ".join(statements))
        return (
            "".join(token + rng.choice([" ", " ", "  ", "\n", "\n\t"]) for token in tokens) + "\n"
        )

    for _ in range(25):
        old = [f"int v{i} = f{i}(v{i - 1}, {rng.randrange(99)});" for i in range(1, 16)]
        place, new = rng.randrange(3, 12), list(old)
        new[place : place + rng.randrange(2)] = ["g(a, b);", "h();"][: rng.randrange(1, 3)]
        change = ["\n".join(lines) + "\n" for lines in (old, new)]
        assert cpp_tokens(moved("a.cpp", *change, laid_out(old))) == cpp_tokens(change[1])
        changed = [*old[:place], old[place].replace("= f", "= other"), *old[place + 1 :]]
        for target in (changed, old + old):
            with pytest.raises(Failed, match="hunk 1"):
                moved("a.cpp", *change, laid_out(target))


def test_upstream_s_own_patch_for_1_10_is_moved_across_the_real_reformat(
    upstream, sources, tmp_path
):
    patch = upstream / "PyTorch-1.10.0_fix-fp16-quantization-without-fbgemm.patch"
    assert fits(patch, "--source", sources["1.13.1"], expect=1)[0]["status"] == "fails"
    output = tmp_path / "new.patch"
    fp8build("patches", "port", patch, "--onto", sources["1.13.1"], "--output", output)
    assert fits(output, "--source", sources["1.13.1"])[0]["status"] == "applies"
    assert read_patch(output).sections[0].before == read_patch(patch).sections[0].before


@pytest.mark.long
def test_the_guide_word_for_word(upstream, sources, tmp_path):
    shutil.copy(next(upstream.glob("PyTorch-1.10.0_fix-fp16*")), tmp_path)
    (tmp_path / "pytorch-v1.13.1.tar.gz").symlink_to(sources["1.13.1"])
    page = (ROOT / "docs/admins/how-to/stale-patch.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    start = f"export PATH={BIN}:$PATH FP8BUILD_PREFIX={tmp_path}/prefix\n"
    said = new_shell(start + "".join(steps), cwd=tmp_path)
    assert re.search(r"fails.*Only the layout.*reformatted.*applies.*proved", said, re.DOTALL)

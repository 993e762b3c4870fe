"""`patches port` on PyTorch's real files, after real formatters."""

import ast
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fp8build.patches.snapshot import open_source
from fp8build.sources.diff import read_patch
from fp8build.util.errors import Failed
from porting import cpp_tokens, moved
from support import (
    FP16,
    HOPPER,
    PREPACK,
    ROOT,
    content_of,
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


def patched(folder, path, patch):
    new_shell(f"patch -p1 --fuzz=0 --no-backup-if-mismatch -i {patch}", cwd=folder)
    return (folder / path).read_text()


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
    other = Path(shutil.copy(HOPPER, tmp_path))
    before = content_of(tmp_path)
    for output in (patch, other, tmp_path / "link", source / PREPACK, source):
        fp8build("patches", "port", patch, "--onto", source, "--output", output, expect=2)
    assert content_of(tmp_path) == before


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


@pytest.mark.long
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

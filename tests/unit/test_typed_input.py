"""matrix.toml and patches.toml as people type them. The random cases have fixed seeds."""

import codecs
import random
import re
import shutil

import pytest

from fp8build.host.module import Module, Toolchain
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import read_catalog
from fp8build.util.errors import BadInput
from fp8build.util.toml import Table
from support import ROOT, SAMPLES, fp8build, toy_matrix, toy_source

MATRIX = (SAMPLES / "matrix-1-site.toml").read_text()
PATCHES = (ROOT / "patches/patches.toml").read_text()
SPELLINGS = [
    ('version = "2.10.0"', ["version = 2.10", 'version = "2.10"', "version = '2.10.0'"]),
    ('version = "2.1.2"', ["version = 2.1", '"version" = "2.1"']),
    ('version = "1.10"', ["version = 1.10"]),
    ('python = "3.10"', ["python = 3.10"]),
    ('cuda = "12.10"', ["cuda = 12.10"]),
    ('pytorch = "2.10"', ["pytorch = 2.10", 'pytorch = " 2.10 "']),
    ('JOBS = "4"', ["JOBS = 4"]),
    ('"foss/2024a"', ['"foss-2024a"']),
    ('from = "conda"', ['from = "Conda"']),
    ('["8.0"]', ["8.0", "[80]", '["a100"]', '"A100"']),
    ('capability = "8.0"', ["capability = 8.0", 'capability = "NVIDIA A100-SXM4-80GB"']),
    ('node = "a100"', ['node = "A100"']),
    ("2027-06-30", ['"2027-06-30"', "2027-06-30T12:00:00"]),
    ('["tests"]', ['"tests"', '[\n  "tests",  # all\n]']),
]
JUNK = [
    "1",
    "2.10",
    "-1",
    "nan",
    "1e999",
    "true",
    '""',
    '" "',
    '"é\\n"',
    '"\\u0000"',
    "[]",
    "[1]",
    "[[]]",
]
JUNK += ["{}", "{ a = 1 }", "2027-06-30", "12:00:00", '"../x"', '"/"', '"' + "9" * 5000 + '"']
SEEDS = range(300)


@pytest.fixture
def folder(tmp_path):
    toy_source(tmp_path)
    shutil.copytree(ROOT / "patches/PyTorch", tmp_path / "PyTorch")
    return tmp_path


def matrix_of(folder, content):
    (path := folder / "matrix.toml").write_bytes(content)
    matrix = load_matrix(path)
    return matrix.packages[0].table, matrix.cells, matrix.exclusions


def catalog_of(folder, content):
    (path := folder / "patches.toml").write_bytes(content)
    return [fix.table for fix in read_catalog(path)]


READERS = pytest.mark.parametrize(
    ("read", "text"), [(matrix_of, MATRIX), (catalog_of, PATCHES)], ids=["matrix", "patches"]
)


def saved(text, chance):
    text = re.sub(
        r"(?m)^(\w+) = ", lambda m: chance.choice(["{} = ", "  {}=", "\t{}\t= "]).format(m[1]), text
    )
    text = text.replace("\n", chance.choice(["\n", "\r\n", "  \n\n"]))
    return chance.choice([text.encode(), codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")])


@READERS
def test_every_spelling_means_the_same(folder, read, text):
    expected = read(folder, text.encode())
    for seed in SEEDS[:100]:
        chance, typed = random.Random(seed), text
        for plain, others in SPELLINGS if read is matrix_of else ():
            typed = typed.replace(plain, chance.choice([plain, *others]))
        assert read(folder, saved(typed, chance)) == expected, seed


def test_two_point_ten_is_not_two_point_one(folder):
    typed = MATRIX.replace('"2.10.0"', "2.10").replace('"2.1.2"', "2.1").replace('"2.10"', "2.10")
    package, cells, _ = matrix_of(folder, typed.encode())
    assert (package.dependencies, cells[-1].entry.easybuild) == (["ninja"], "5.3.0")
    assert [str(cell.id) for cell in cells][:3] == ["2.10.0@local", "2.10.0@a100", "2.1.2@local"]
    (table, *_) = catalog_of(folder, PATCHES.replace('">=1.11,<2.0"', "2.10").encode())
    assert list(table.pytorch.filter(["2.1.2", "2.10.0"])) == ["2.10.0"]


def damaged(text, chance):
    lines = text.splitlines()
    place = chance.randrange(len(lines))
    key, line = lines[place].partition("=")[0], lines[place]
    cut = chance.randrange(len(line) + 1)
    lines[place] = chance.choice(
        [
            *(f"{key}= {chance.choice(JUNK)}" for _ in range(5)),
            *("", chance.choice(lines), line[:cut], line[:cut] + line[cut + 1 :]),
            line[:cut] + chance.choice("[]{}=.\"'\\\0“ 0") + line[cut:],
        ]
    )
    return "\n".join(lines).encode()


@READERS
def test_a_damaged_file_opens_or_is_refused_with_a_way_out(folder, read, text):
    refusals = []
    for seed in SEEDS:
        try:
            read(folder, damaged(text, random.Random(seed)))
        except BadInput as error:
            refusals.append(str(error))
    assert len(refusals) > len(SEEDS) / 2
    for refusal in refusals:
        assert re.match(rf"{folder}/\w+\.toml: .+\n.", refusal, re.DOTALL), refusal


@READERS
def test_a_mistyped_key_gets_the_right_suggestion(folder, read, text):
    chance = random.Random(0)
    known = {name for table in Table.__subclasses__() for name in table.model_fields}
    for key in sorted(set(re.findall(r"(?m)^(\w{5,}) =", text))):
        place = chance.randrange(1, len(key) - 1)
        swapped = key[:place] + key[place + 1] + key[place] + key[place + 2 :]
        for typo in {key.upper(), key[:place] + key[place + 1 :], swapped} - known - {key}:
            with pytest.raises(BadInput, match=f"Did you mean {key}[?]"):
                read(
                    folder,
                    text.replace(f"\n{key} =", f"\n{typo} =")
                    .replace(f"{key} = 1\n[", f"{typo} = 1\n[")
                    .encode(),
                )


ENTRY = '[[pytorch]]\nfrom = "interpreter"\ninterpreter = "never/started"\n'


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("#" * 2**20, "it is larger than 1 MiB"),
        (ENTRY * 65, "pytorch: there may be at most 64"),
        (ENTRY + "".join(f"[nodes.n{i}]\n" for i in range(65)), "nodes: there may be at most 64"),
        (ENTRY * 57 + "".join(f"[nodes.n{i}]\n" for i in range(9)), "513 cells, and the limit is"),
        ("a = " + "[" * 5000 + "]" * 5000, "not valid TOML"),
        ("".join(f"k{i} = 1\n" for i in range(50_000)), "There are 49981 more mistakes"),
    ],
    ids=["size", "entries", "nodes", "cells", "depth", "mistakes"],
)
def test_past_a_limit_nothing_is_looked_at(tmp_path, rest, cause):
    with pytest.raises(BadInput, match=cause):
        load_matrix(toy_matrix(tmp_path, rest))  # which has no source


def test_a_file_without_an_end():
    assert "larger than 1 MiB" in fp8build("list", "--matrix", "/dev/zero", expect=2).stderr


def test_a_node_is_chosen_in_any_letter_case(folder):
    (folder / "matrix.toml").write_text(MATRIX)
    assert [str(c.id) for c in load_matrix(folder / "matrix.toml").select([], ["A100"])] == [
        "2.10.0@a100"
    ]


@pytest.mark.parametrize(
    ("name", "suffix", "toolchain"),
    [
        ("PyTorch-2.9.1-foss-2025a-CUDA-12.8.0-whl.eb", "-CUDA-12.8.0-whl", ("foss", "2025a")),
        ("PyTorch-2.9.1-intel-compilers-2024.2.0.eb", "", ("intel-compilers", "2024.2.0")),
        ("PyTorch-2.9.1-CUDA-12.8.0.eb", "-CUDA-12.8.0", None),
        ("PyTorch-2.9.1-whl-CUDA-12.8.0.eb", "-whl-CUDA-12.8.0", None),
    ],
)
def test_what_an_easyconfig_s_name_tells(name, suffix, toolchain):
    expected = Module("PyTorch", "2.9.1", suffix, toolchain and Toolchain(*toolchain), True)
    assert Module.of_easyconfig(name) == expected

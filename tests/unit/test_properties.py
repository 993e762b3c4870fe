"""What must hold for any input: matrices, globs, ported patches, scrubbing and verdicts."""

import base64
import json
import re
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fp8build.matrix.globs import matcher
from fp8build.matrix.load import load_matrix
from fp8build.results import FAILING, Outcome, Results, load_results
from fp8build.util.errors import BadInput, Failed
from fp8build.util.scrub import Scrubber
from porting import cpp_tokens, moved
from support import SAMPLES, toy_matrix, toy_source

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

MATRIX = (SAMPLES / "matrix-1-site.toml").read_text().splitlines()
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\x7f"), min_size=1)
VALUES = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), TEXT),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy_source(tmp_path_factory.mktemp("project")).parent


@given(st.sampled_from([n for n, line in enumerate(MATRIX) if " = " in line]), VALUES)
def test_a_matrix_with_any_value_loads_or_names_the_key(folder, number, value):
    line = f"{MATRIX[number].partition(' = ')[0]} = {json.dumps(value, ensure_ascii=False)}"
    path = folder / "matrix.toml"
    path.write_text("\n".join([*MATRIX[:number], line, *MATRIX[number + 1 :]]), encoding="utf-8")
    try:
        outcome = f"{len(load_matrix(path).cells)} cells"
    except BadInput as error:
        outcome = str(error)
    assert re.match(rf"(?s)[1-9]\d* cells$|{path}: [a-z_]+[^\n]*: .+\n.", outcome)


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_text_in_a_matrix_arrives_unchanged_in_each_encoding(folder, text, encoding):
    path = toy_matrix(folder, sanity="HERE")
    quoted = json.dumps(text, ensure_ascii=False)
    path.write_bytes(path.read_text().replace('"HERE"', quoted).encode(encoding))
    assert load_matrix(path).packages[0].table.sanity == [text]


TEST_IDS = st.text(st.sampled_from("ab_:./-[]()!^\\|+ é"), min_size=1)


@given(TEST_IDS, st.data())
def test_a_glob_matches_the_id_that_it_was_cut_from(id, data):
    start, end = sorted(data.draw(st.integers(0, len(id))) for _ in range(2))
    for pattern in (id, f"{id[:start]}*{id[end:]}", f"*{id[start:end]}*"):
        assert matcher(pattern)(id)


@given(TEST_IDS)
def test_a_glob_without_a_star_matches_no_longer_id(id):
    assert not matcher(id)(f"{id}x")
    assert not matcher(id)(f"x{id}")


@settings(max_examples=40)
@given(st.integers(3, 8), st.integers(0, 1), st.integers(1, 2), st.randoms(use_true_random=False))
def test_a_port_follows_any_layout_and_never_guesses(place, removed, added, random):
    """Every statement is unique, so each port must succeed, until one is changed or doubled."""

    def laid_out(statements):
        tokens = re.findall(r"\w+|\S", " ".join(statements))
        return "".join(token + random.choice([" ", "  ", "\n", "\n\t"]) for token in tokens) + "\n"

    old = [f"int v{i} = f{i}(v{i - 1});" for i in range(1, 13)]
    new = [*old[:place], *["g(a, b);", "h();"][:added], *old[place + removed :]]
    change = ["\n".join(lines) + "\n" for lines in (old, new)]
    assert cpp_tokens(moved("a.cpp", *change, laid_out(old))) == cpp_tokens(change[1])
    changed = [*old[:place], old[place].replace("= f", "= other"), *old[place + 1 :]]
    for target in (changed, old + old):
        with pytest.raises(Failed, match="hunk 1"):
            moved("a.cpp", *change, laid_out(target))


SECRETS = st.text(st.sampled_from("abcXYZ019+/=&% é"), min_size=6)


@given(st.lists(SECRETS, min_size=1, max_size=3), st.lists(st.text(), min_size=4, max_size=4))
@example(["abcabc", "abcabcXYZ"], [""] * 4)
def test_no_form_of_a_secret_survives(secrets, around):
    scrubber = Scrubber(secrets)
    for secret in secrets:
        forms = [secret, quote(secret, safe=""), base64.b64encode(secret.encode()).decode()]
        clean = scrubber.text("".join(map("".join, zip(around, [*forms, ""]))))
        assert not [form for form in forms if form in clean]


@given(st.text(st.sampled_from("mnop :[]/_.\n")))
def test_text_without_a_secret_is_left_alone(text):
    assert Scrubber(["abcXYZ019"]).text(text) == text


TESTS = st.fixed_dictionaries(
    {
        "id": st.text(max_size=3),
        "outcome": st.one_of(st.just("passed"), st.sampled_from(Outcome.__args__)),
        "digests": st.dictionaries(st.just("cast"), st.sampled_from("12")),
    }
)
GPUS = st.fixed_dictionaries(
    {"name": st.just("GPU"), "capability": st.sampled_from(["8.0", "9.0"])},
    optional={"tests_passed": st.just(1)},
)
CELLS = st.fixed_dictionaries(
    {"id": st.just("2.7.1@node"), "tests": st.lists(TESTS, max_size=3)},
    optional={
        "capability": st.just("9.0"),
        "gpu": GPUS,
        "ended": st.booleans(),
        "error": st.just("lost"),
        "build": st.fixed_dictionaries({"status": st.sampled_from(["built", "failed", "not-run"])}),
    },
)


def judged(cells):
    results = Results(format=1, cells=cells)
    results.judge()
    return results


@settings(max_examples=300)
@given(st.lists(CELLS, max_size=2))
def test_a_run_is_green_exactly_if_there_is_evidence_for_each_cell(cells):
    def has_evidence(cell):
        outcomes = {test["outcome"] for test in cell["tests"]}
        return (
            "passed" in outcomes
            and outcomes.isdisjoint([*FAILING, "not-run"])
            and cell.get("ended", True)
            and "error" not in cell
            and cell.get("build", {"status": "built"})["status"] == "built"
            and ("capability" not in cell or {"9.0", 1} < set(cell.get("gpu", {}).values()))
        )

    digests = {d for cell in cells for test in cell["tests"] for d in test["digests"].values()}
    green = bool(cells) and all(map(has_evidence, cells)) and len(digests) < 2
    assert (judged(cells).verdict == "passed") == green


@given(st.lists(CELLS, max_size=2))
def test_results_come_back_as_they_were_saved(folder, cells):
    (results := judged(cells)).save(folder)
    assert load_results(folder).model_dump() == results.model_dump()

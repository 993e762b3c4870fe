"""What a cell's tests have shown: which ran on the GPU, and which earlier failures still count."""

from __future__ import annotations

import collections
from collections.abc import Collection

from fp8build.matrix.globs import matcher
from fp8build.results import CaseResult, CellResult
from fp8build.testing.spec import CellSpec


def count_gpu_tests(spec: CellSpec, result: CellResult) -> None:
    if not (result.gpu and spec.gpu_tests):
        return
    needs_gpu, counts = matcher(spec.gpu_tests), result.counts
    passed = (test for test in result.tests if test.outcome == "passed")
    result.gpu.tests_passed = sum(bool(needs_gpu(test.id)) for test in passed)
    if result.capability:
        skips = _unexpected(spec, list(filter(_has_not_run, result.tests)))
        if len(skips) <= counts["passed"]:
            skips = [t for t in skips if t.outcome != "xfailed" or "[NOTRUN]" in _reason(t)]
            # A file that skips whole may hold GPU tests too.
            skips = [test for test in skips if needs_gpu(test.id) or "::" not in test.id]
        reasons = collections.Counter(_reason(test) for test in skips)
        result.unexpected_skips = dict(reasons.most_common())


def _has_not_run(test: CaseResult) -> bool:
    """Return whether a test may not have run. A pass has a message if a subtest skipped."""
    return test.outcome in ("skipped", "xfailed") or (
        test.outcome == "passed" and bool(test.message)
    )


def _reason(test: CaseResult) -> str:
    return (test.message or "").strip().partition("\n")[0]


def _unexpected(spec: CellSpec, skips: list[CaseResult]) -> list[CaseResult]:
    for tests, reason in ((matcher(a), matcher(b)) for a, b in spec.expected_skips):
        skips = [test for test in skips if not (tests(test.id) and reason(_reason(test)))]
    return skips


def forget_retired_failures(
    spec: CellSpec, result: CellResult, deselected: Collection[str]
) -> None:
    """Drop the earlier failures that are now excluded, or that an edit has removed or marked."""
    outcomes = {test.id: test.outcome for test in result.tests}
    files = {id.partition("::")[0] for id in outcomes} if spec.has_new_tests else set()
    files -= {argument.partition("::")[0] for argument in spec.arguments if "::" in argument}
    excluded = [matcher(rule.tests) for rule in spec.exclusions]

    def is_retired(id: str) -> bool:
        if id in outcomes:
            return outcomes[id] == "xfailed" and spec.has_new_tests
        was_removed = id.partition("::")[0] in files and id not in deselected
        return was_removed or any(rule(id) for rule in excluded)

    result.failed_before = [id for id in result.failed_before if not is_retired(id)]

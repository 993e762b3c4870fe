"""The helper that runs functions on several ranks never passes what has not passed."""

import os
import time

import pytest
import torch.distributed as dist

from fp8ext.testing import Ranks


def on_rank_raise():
    return 1 / (dist.get_rank() - 1)


def test_one_rank_that_raises_fails_the_run(start_ranks):
    ranks = start_ranks(2, "cpu")
    assert ranks.run(dist.get_rank) == [0, 1]
    with pytest.raises(AssertionError, match=r"(?s)^rank 1: .*ZeroDivisionError"):
        ranks.run(on_rank_raise)


@pytest.mark.parametrize(
    ("call", "words"),
    [((os._exit, 7), "it ended with exit code 7"), ((time.sleep, 99), "no answer in time")],
    ids=["dies", "hangs"],
)
def test_a_rank_that_dies_or_hangs_fails_the_run(call, words):
    if reason := Ranks.why_unavailable(1, "cpu"):
        pytest.skip(reason)
    with Ranks(1) as ranks:
        ranks.timeout = 0.1 if call[0] is time.sleep else ranks.timeout
        with pytest.raises(AssertionError, match=f"rank 0: {words}"):
            ranks.run(*call)


def test_what_ranks_lack_is_named():
    lacking = "a GPU for each of 999 rank(s)" if dist.is_available() else "no torch.distributed"
    assert lacking in Ranks.why_unavailable(999, "cuda")

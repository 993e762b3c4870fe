"""What the bot keeps from one call to the next."""

import json

import pytest

from fp8build.pulls.bot import Inbox
from fp8build.pulls.connection import RateLimit
from fp8build.util.records import read_record, write_record
from support import SAMPLES


@pytest.mark.parametrize(
    ("name", "model"), [("bot-inbox-1.json", Inbox), ("rate-limit-1.json", RateLimit)]
)
def test_format_1_is_read_in_full(tmp_path, name, model):
    write_record(tmp_path / name, read_record(SAMPLES / name, model))
    assert json.loads((tmp_path / name).read_text()) == json.loads((SAMPLES / name).read_text())

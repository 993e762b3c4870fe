"""Unit tests need nothing built or downloaded, so the shared install prefix is closed to them."""

import pytest

_NEED_THE_PREFIX = {"prefix", "program", "simulation", "any_simulation", "sources", "upstream"}


@pytest.fixture(autouse=True)
def _nothing_built(request):
    assert _NEED_THE_PREFIX.isdisjoint(request.fixturenames), "move it to tests/integration"

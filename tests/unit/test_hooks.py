"""The version ranges that EasyBuild hooks get."""

import pytest
from packaging.specifiers import SpecifierSet

from fp8build.build.hooks import intervals
from fp8build.host.torch_releases import KNOWN


@pytest.mark.parametrize("range", [">=1.11,<2.2", "==2.1.*", "~=2.1.1", ">2.0,<=2.4,!=2.2.1", "<2"])
def test_the_hooks_read_a_range_as_fp8build_does(range):
    found = intervals(SpecifierSet(range))
    for release in KNOWN:
        numbers = tuple(map(int, release.split(".")))
        assert any(a <= numbers < b for a, b in found) == (release in SpecifierSet(range))

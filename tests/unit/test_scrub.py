"""What counts as a secret, and its removal from text."""

import base64

import pytest

from fp8build.util.scrub import Scrubber
from fp8build.util.secrets import secrets_in


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ({"https_proxy": "http://me:p%40ss-word@proxy:3128"}, "p@ss-word"),
        ({"https_proxy": "me:pa/ss@proxy:3128"}, "pa/ss"),
        ({"COLOUR": "k3yk3yk3yk3y"}, base64.b64encode(b"k3yk3yk3yk3y").decode()),
        ({"COLOUR": "q1w2e3r4t5y6u7i8o9p0"}, "q1w2e3r4...u7i8o9p0"),
        ({"DB_PASSWORD": "open sesame"}, "open%20sesame"),
        ({}, "ghp_" + "a1" * 18),
        ({}, "-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_what_counts_as_a_secret(env, text):
    assert Scrubber(secrets_in(env)).text(f"saw '{text}' there") == "saw '***' there"


def test_ordinary_settings_are_no_secrets():
    env = {
        "HOME": "/tmp/user12345678",
        "LANG": "en_US.UTF-8",
        "TERM": "xterm-256color",
        "MAX_JOBS": "4",
    }
    assert (
        secrets_in({**env, "LOADEDMODULES": "GCC/12.3.0:zlib/1.2", "SSH_KEY": "/tmp/id_ed25519"})
        == set()
    )

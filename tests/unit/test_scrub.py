"""What counts as a secret, and its removal from text."""

import base64

import pytest

from fp8build.matrix.environment import Environment, secrets_in_shell
from fp8build.matrix.schema import PackageTable
from fp8build.util.scrub import Scrubber, mask_files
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


@pytest.mark.parametrize(
    ("name", "value", "is_stored"),
    [
        ("CFLAGS", "-march=x86-64-v3", True),
        ("CC", "x86_64-linux-gnu-gcc-12", True),
        ("TORCH_CUDA_ARCH_LIST", "8.0;8.9;9.0+PTX", True),
        ("TOKENIZER", "bert-base", True),
        ("SSH_KEY", "/no/such/id_rsa", True),
        ("REPOSITORY", "ssh://git@example.org/a", True),
        ("KEY_DTYPE", "float16", True),
        ("PAD_TOKEN_ID", "128001", True),
        ("DATA", "https://example.org/d?token=hunter22", False),
        ("HOOK", "https://example.org/hooks/k3q8z1x7c4v9b2n6", False),
        ("CMAKE_ARGS", "-DFOO=1 -DLICENSE_KEY=hunter22", False),
        ("DB", "host=db password=correct-horse", False),
        ("HEADER", "X-Api-Key: hunter22", False),
        ("MYSQL_PWD", "$uperSecret", False),
        ("HF_TOKEN", "hunter22", False),
        ("INDEX", "https://me:hunter22@example.org/simple", False),
        ("INDEX", "https://k3q8z1x7c4@example.org/simple", False),
        ("OPTIONS", "--login ghp_" + "a1" * 18, False),
        ("LICENCE", "k3q8z1x7c4v9b2n6", False),
    ],
)
def test_which_variables_may_be_stored(name, value, is_stored):
    environment = Environment(PackageTable(name="a", source="b", tests="c"), {name: value})
    expected = {name: value}, {}
    assert (environment.public, environment.secrets) == expected[:: 1 if is_stored else -1]


@pytest.mark.parametrize(
    "line",
    [
        "export A_TOKEN='hunter22'",
        "login --password hunter22",
        "login --api-key=hunter22",
        "curl -u me:hunter22 example.org",
        "curl -H 'Authorization: Bearer hunter22'",
        "--export=ALL,MY_SECRET=hunter22,N=1",
    ],
)
def test_secrets_in_shell_lines(line):
    assert "hunter22" in secrets_in_shell([line])


def test_a_secret_is_masked_anywhere_in_a_long_log(tmp_path):
    log, start = tmp_path / "log", b"." * (2**20 - 4)
    log.write_bytes(start + b"hunter22 hunter22")
    mask_files([log], ["hunter22"])
    assert log.read_bytes() == start + b"******** ********"


def test_only_a_password_or_a_listed_secret_may_change_without_a_rebuild():
    def checksums(value):
        package = PackageTable(name="a", source="b", tests="c", secrets="LISTED")
        env = dict.fromkeys(["CACHE_KEY", "A_PASSWORD", "LISTED"], value)
        return set(Environment(package, env).checksums.items())

    assert [name for name, _ in checksums("float16") - checksums("bfloat16")] == ["CACHE_KEY"]

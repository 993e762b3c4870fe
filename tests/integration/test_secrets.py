"""No secret reaches a report, from a real build or test run."""

from support import fp8build

FORMATS = [["--format", name] for name in ("md", "json", "junit", "html")] + [
    ["--pr", "a/b#1", "--dry-run"]
]


def test_no_secret_reaches_any_report(lab, tmp_path):
    """The tests never get the caller's variables, so this one reads them from a file."""
    secrets = {
        "proxy": "s3same",
        "innocent": "zq81hfk2nvb7tw04",
        "setup": "mm42xx19rrtt7750",
        "env": "7yy3kkd0pqa81zz2",
    }
    (tmp_path / "seen").write_text(f"{secrets['proxy']} {secrets['innocent']}")
    test = f"""
        import os, pytest
        SEEN = [*open("{tmp_path}/seen").read().split(), os.environ["COLOUR"], os.environ["SHAPE"]]
        @pytest.mark.parametrize("secret", SEEN)
        def test_it(secret):
            print(SEEN)
            assert not SEEN, "mark " + secret
        """
    rest = f'[package.env]\nSHAPE = "{secrets["env"]}"\n'
    rest += f'[nodes.local]\nsetup = "export COLOUR={secrets["setup"]}"'
    lab.project(tmp_path, "telling", {"tests/test_toy.py": test}, rest)
    env = {
        "https_proxy": f"http://me:{secrets['proxy']}@127.0.0.1:9",
        "WEATHER": secrets["innocent"],
    }
    result = lab.run(tmp_path, "run", env=env, expect=1)
    texts = [fp8build("report", tmp_path / "run", *more, expect=1).stdout for more in FORMATS]
    assert all("mark ***" in text for text in texts)
    assert "Captured stdout" in texts[3]
    texts += [result.stdout, result.stderr, (tmp_path / "run/report.md").read_text()]
    assert [name for name, secret in secrets.items() if secret in "".join(texts)] == []


def holders(secrets, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [(path, s) for path in files for s in secrets if s.encode() in path.read_bytes()]


def test_secrets_reach_builds_and_tests_and_no_file(lab, tmp_path):
    secrets = {
        "A_TOKEN": "7yy3kkd0pq",  # in package.env
        "OF_ENTRY": "k3q8z1x7c4v9b2n6",
        "MARKED": "open sesame",
        "NAMED": "correct-horse",
        "OF_SETUP_KEY": "mm42xx19rr",
    }
    everywhere = "import os\nprint(*os.environ.values(), sep='\\n')\n"
    everywhere += f"SEEN = [len(os.environ.get(name, '')) for name in {list(secrets)}]\n"
    setup = f"""{everywhere}assert SEEN == [10, 16, 11, 13, 0]
assert not os.path.exists("{tmp_path}/broken"), "3 tests did not pass: " + os.environ["OF_ENTRY"]
from setuptools import setup
setup(name="blurting", version="1.0", packages=["blurting"])"""
    test = f"{everywhere}def test_it(pytestconfig):\n    assert SEEN == [10, 16, 11, 13, 10]\n"
    test += "    assert pytestconfig.getini('junit_suite_name').endswith('argum3nt')"
    rest = f"""env = {{ OF_ENTRY = "{secrets["OF_ENTRY"]}" }}
[package.env]\nA_TOKEN = "{secrets["A_TOKEN"]}"\nMARKED = "{secrets["MARKED"]}"
[nodes.local]\nsetup = "set -x; export OF_SETUP_KEY={secrets["OF_SETUP_KEY"]}"
"""
    keys = {"version": "1.0", "secrets": ["MARKED", "NAMED"], "tests": ["-s", "tests"]}
    keys["tests"] += ["-o", "junit_suite_name=API_TOKEN=in-argum3nt"]
    keys["sanity"] = [f"echo --password=in-sanity | tee {tmp_path}/sane"]
    lab.project(tmp_path, "blurting", {"setup.py": setup, "tests/test_toy.py": test}, rest, **keys)
    assert "NAMED is not set" in lab.run(tmp_path, "run", expect=2).stderr
    env = {"NAMED": secrets["NAMED"], "EASYBUILD_ZIP_LOGS": "gzip"}

    (tmp_path / "broken").touch()
    lab.run(tmp_path, "run", env=env, expect=1)
    texts = [fp8build("report", tmp_path / "run", *more, expect=1).stdout for more in FORMATS]
    assert all("3 tests did not pass: ***" in text for text in texts)

    (tmp_path / "broken").unlink()
    lab.run(tmp_path, "run", env=env)
    lab.run(tmp_path, "recipes")
    assert (tmp_path / "sane").read_text() == "--password=in-sanity\n"
    assert list(lab.prefix.glob("software/blurting/*/easybuild/*.log"))
    places = lab.prefix, tmp_path / "run", tmp_path / "easyconfigs"
    assert holders([*secrets.values(), "in-sanity", "in-argum3nt"], *places) == []
    assert not (tmp_path / "run/cells/lab@local/work").stat().st_mode & 0o077

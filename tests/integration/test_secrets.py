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


def test_a_failed_build_shows_no_secret_and_is_red_whatever_it_says(lab, tmp_path):
    setup = "import os\nraise RuntimeError('3 tests did not pass: ' + os.environ['A_TOKEN'])"
    lab.project(
        tmp_path,
        "blurting",
        {"setup.py": setup},
        '[package.env]\nA_TOKEN = "7yy3kkd0pq"',
        version="1.0",
    )
    lab.run(tmp_path, "run", expect=1)
    texts = [fp8build("report", tmp_path / "run", *more, expect=1).stdout for more in FORMATS]
    assert all("3 tests did not pass: ***" in text and "7yy3kkd0pq" not in text for text in texts)

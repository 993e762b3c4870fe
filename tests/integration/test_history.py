"""What failed stays failed until it passes, whichever command comes next."""

from lab import cells
from support import fp8build, write_files

TESTS = """
    import os, pathlib, pytest
    MODE = pathlib.Path({folder!r}, "mode").read_text()
    def test_steady(record_property): record_property("digest:sum", os.environ.get("SUM", ""))
    def test_shaky():
        if MODE == "skip": pytest.skip()
        assert MODE != "fail" or "SUM" in os.environ
    if MODE != "few":
        @pytest.mark.parametrize("n", range(3))
        def test_many(n): pass
    """


def project(lab, folder, name, mode, rest="", **package):
    write_files(folder, {"test_it.py": TESTS.format(folder=str(folder)), "mode": mode})
    lab.project(folder, name, rest=rest, **{"tests": ["test_it.py"], "retries": 0, **package})


def is_published(lab, name):
    return (lab.prefix / "modules/all" / name).exists()


def test_a_failure_holds_its_build_back_until_it_passes(lab, tmp_path):
    nodes = '[nodes.one]\n[nodes.two]\nsetup = "export SUM="'
    project(lab, tmp_path, "shaky", "fail", nodes)
    lab.run(tmp_path, "run", expect=1)
    refusal = "test_it.py::test_shaky failed on node one, with no pass since"
    project(lab, tmp_path, "shaky", "fail", nodes, sanity=["true"])
    assert refusal in lab.run(tmp_path, "build", "--run-dir", "build", expect=1).stderr

    project(lab, tmp_path, "shaky", "skip", nodes)
    assert (
        "test_shaky failed earlier" in lab.run(tmp_path, "run", "--rerun-failed", expect=3).stdout
    )
    project(lab, tmp_path, "shaky", "pass", nodes, tests=["test_it.py", "-k", "steady"])
    assert "4 deselected" in lab.run(tmp_path, "run", "--node", "one", expect=3).stdout
    project(lab, tmp_path, "shaky", "pass", nodes)
    assert refusal in lab.run(tmp_path, "run", "--node", "two").stdout
    assert not is_published(lab, "shaky")

    lab.run(tmp_path, "run", "--node", "one")
    assert lab.value("shaky") == "1"

    (tmp_path / "mode").write_text("few")
    assert "2 passed, 3 vanished" in lab.run(tmp_path, "test", "--node", "one").stdout
    formats = [["--format", name] for name in ("md", "json", "junit", "html")]
    for options in [*formats, ["--pr", "a/b#1", "--dry-run"]]:
        report = fp8build("report", tmp_path / "run", *options).stdout.replace("\\", "")
        assert "vanished" in report
        assert "test_many[0]" in report


def test_neither_one_cell_alone_nor_a_rebuild_settles_a_digest(lab, tmp_path):
    project(lab, tmp_path, "uneven", "pass", '[nodes.one]\n[nodes.two]\nsetup = "export SUM=2"')
    lab.run(tmp_path, "run", expect=1)
    lab.run(tmp_path, "run", "--node", "two", expect=3)
    assert cells(tmp_path)[0]["unconfirmed"] == ["sum"]
    assert "digest sum failed" in lab.run(tmp_path, "build", "--", "--rebuild", expect=1).stderr
    assert not is_published(lab, "uneven")
    lab.run(tmp_path, "build", "--force")
    assert lab.value("uneven") == "1"

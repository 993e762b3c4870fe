"""Easyconfigs that are not ours, under the real eb: in a cell, under env --eb, and offline."""

import json
import os
import textwrap

import pytest

from fp8build.build import hooks
from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.recipes.render import MARK
from fp8build.results import CellId, CellResult
from fp8build.testing.easyconfig import EasyconfigSpec, execute
from lab import is_gone
from support import (
    content_of,
    fp8build,
    mock_program,
    new_shell,
    seeded_prefix,
    toy_matrix,
    toy_source,
    write_files,
)

PASSWORD = "zq81%40hfk2"
# What PyTorch's run_test.py prints for ten failures, which its easyblock lets pass.
TEN_FAILURES = "".join(f"FAILED test_ops.py::TestOps::test_{n} - assert 0\n" for n in range(10)) + (
    "=== 10 failed, 90 passed in 1.00s ===\ntest_ops failed!\n"
)


def recipe(name, rest="", easyblock="Bundle", version="1.0"):
    head = f"""
        easyblock = '{easyblock}'
        name = '{name}'
        version, homepage, description, toolchain = '{version}', '-', '-', SYSTEM
        postinstallcmds = ['touch %(installdir)s/made']
        sanity_check_paths = {{'files': ['made'], 'dirs': []}}
        """
    return textwrap.dedent(head) + textwrap.dedent(rest)


@pytest.fixture
def site(prefix, tmp_path):
    """An empty prefix. eb's configuration is read afresh."""
    easybuild._shown_config.cache_clear()
    yield Prefix.at(seeded_prefix(tmp_path / "prefix", prefix))
    easybuild._shown_config.cache_clear()


def cell(site, file, **more):
    script = hooks.write(file.with_name("hooks"), [], None, [])
    spec = EasyconfigSpec(
        result=CellResult(id=CellId(file.stem, "local")),
        recipe=file,
        prefix=site.scratch(file.with_name("scratch")),
        robot=[file.parent],
        capability=None,
        eb_arguments=[f"--hooks={script}", "--debug"],
        **more,
    )
    execute(spec, file.with_name("cell"), 1)
    return {test.id: test for test in spec.result.tests}


def test_pytorch_s_cell_gets_the_site_s_settings_and_fails_for_ten_tests(
    site, tmp_path, monkeypatch
):
    """With the real PyTorch easyblock, which compiles nothing here, and a mock of nvidia-smi."""
    rest = f"""
        dependencies = [('filtered', '1.0')]
        skipsteps, testinstall = ['configure', 'build', 'install', 'sanitycheck'], False
        runtest = 'echo %(cuda_compute_capabilities)s > {tmp_path}/for; env | tee {tmp_path}/env'
        runtest += '; cat {tmp_path}/output; false'
        """
    files = {"PyTorch-2.1.2.eb": recipe("PyTorch", rest, "EB_PyTorch", "2.1.2")}
    write_files(tmp_path, {**files, "output": TEN_FAILURES})
    mock_program(tmp_path / "bin", "nvidia-smi", "echo NVIDIA H100, 9.0")
    network = {"https_proxy": f"http://me:{PASSWORD}@localhost:9", "CURL_CA_BUNDLE": "/site/ca.pem"}
    settings = {"EASYBUILD_FILTER_DEPS": "filtered", "EASYBUILD_SKIP_TEST_STEP": "1"}
    for name, value in {**network, **settings}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    tests = cell(site, tmp_path / "PyTorch-2.1.2.eb")

    assert tests.pop("eb::build, test and sanity check").outcome == "passed"
    assert {id: test.outcome for id, test in tests.items()} == {
        f"tests::test_{n}": "failed" for n in range(10)
    }
    assert (tmp_path / "for").read_text() == "9.0\n"
    env = (tmp_path / "env").read_text()
    assert all(f"{name}={value}\n" in env for name, value in network.items())
    assert "CUDA_SANITY_CHECK" not in env
    kept = {**content_of(tmp_path / "scratch"), **content_of(tmp_path / "cell")}
    assert any(b"me:***@localhost" in text for text in kept.values())
    assert [path for path, text in kept.items() if b"zq81" in text] == []


def test_a_recipe_s_test_that_hangs_is_ended(site, tmp_path):
    talk = f"for n in 1 2 3 4 5 6; do echo $n; sleep 0.5; done; echo $$ > {tmp_path}/pid"
    rest = f"sanity_check_commands = ['{talk}; sleep 1000']"
    write_files(tmp_path, {"tool-1.0.eb": recipe("tool", rest)})
    [test] = cell(site, tmp_path / "tool-1.0.eb", timeout=2).values()
    assert (test.outcome, "sleep 1000" in test.message) == ("timeout", True)
    assert is_gone((tmp_path / "pid").read_text())


@pytest.mark.parametrize(
    "option", ["", pytest.param('--hooks "$GENERATED"', marks=pytest.mark.long)]
)
def test_stock_eb_is_strict_with_our_easyconfigs_only(site, tmp_path, option):
    noting = f"""
        import json
        from easybuild.tools.config import build_option
        def post_configure_hook(block):
            seen = [build_option("cuda_sanity_check_error_on_failed_checks")]
            seen += [block.cfg["cuda_compute_capabilities"], sorted(block.cfg.dependency_names())]
            json.dump(seen, open("{tmp_path}/" + block.name + ".json", "w"))
        """
    ours = """
        dependencies = [('upstream', '1.0'), ('CMake', '1.0')]
        cuda_compute_capabilities = ['8.6', '9.0']
        """
    recipes = {
        "o/ours/ours-1.0.eb": MARK + recipe("ours", ours),
        "c/CMake/CMake-1.0.eb": MARK + recipe("CMake"),
        "u/upstream/upstream-1.0.eb": recipe(
            "upstream", "dependencies = [('CMake', '0.9'), ('CUDA', '11.7.0')]"
        ),
    }
    write_files(write_files(tmp_path, {"site.py": noting}) / "easyconfigs", recipes)
    settings = "[config]\nfilter-deps = CMake,CUDA\nhide-deps = upstream\n"
    write_files(tmp_path, {"easybuild/config.cfg": f"{settings}hooks = {tmp_path}/site.py\n"})
    env = {"XDG_CONFIG_HOME": tmp_path}
    setup = fp8build("env", "--eb", cwd=tmp_path, env=env).stdout
    if option:
        setup += f"GENERATED={fp8build('hooks', cwd=tmp_path, env=env).stdout}"
    eb = f"XDG_CONFIG_HOME={tmp_path} eb --robot --prefix {tmp_path}/stock {option} ours-1.0.eb"
    new_shell(f"{setup}\n{eb}", cwd=tmp_path)

    seen = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
    assert seen["upstream"] == [False, ["8.6"], []]
    assert seen["ours"] == [True, ["8.6", "9.0"], ["CMake", "upstream"]]
    assert (tmp_path / "stock/modules/all/upstream/1.0.lua").exists()


def test_doctor_names_what_downloads_while_it_builds(site, tmp_path):
    files = {
        "PyTorch-2.1.2.eb": recipe(
            "PyTorch", "dependencies = [('maturin', '1.0')]", version="2.1.2"
        ),
        "maturin-1.0.eb": recipe("maturin", "builddependencies = [('Rust', '1.0')]"),
        "Rust-1.0.eb": recipe("Rust"),
    }
    toy_source(write_files(tmp_path, files))
    toy_matrix(tmp_path, '[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "PyTorch-2.1.2.eb"\n')
    said = fp8build("doctor", "--offline", cwd=tmp_path, expect=3).stderr
    assert "eb cannot build Rust-1.0.eb offline" in said

"""Entries that stand on a site's toolchain, under each module tool and naming scheme."""

import json
import shutil

import pytest
from toy_site import ToySite

from fp8build.patches.snapshot import open_source
from lab import built, cells
from support import (
    PREPACK,
    content_of,
    fp8build,
    seeded_prefix,
    toy_matrix,
    toy_source,
    write_files,
)

EXTENSION = "torch/utils/cpp_extension.py"
WITH_A_LIBRARY = {
    "core/CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.20)
        project(core C)
        add_library(core SHARED core.c)
        install(TARGETS core LIBRARY DESTINATION lib)
        """,
    "core/core.c": "int value(void) { return 1; }\n",
    "setup.py": """
        from setuptools import Extension, setup
        link = Extension("toy.link", ["link.c"], libraries=["core"])
        setup(name="toy", version="1.0", packages=["toy"], ext_modules=[link])
        """,
    "link.c": "int value(void); int linked(void) { return value(); }\n",
    "toy/__init__.py": """
        import ctypes, glob
        VALUE = ctypes.CDLL(*glob.glob(__path__[0] + "/link*")).linked()
        """,
    "tests/test_toy.py": """
        import os, toy, torch
        def test_it():
            assert toy.VALUE > 0 and torch.__version__.startswith("1.11.0")
            assert os.environ["HOOKED_TOY"] == os.environ["HOOKED_PYTORCH"] == "yes"
        """,
}
LIBRARY = '[[package.libraries]]\nname = "core"\nsource = "core"\n'


def project(folder, entry):
    toy_source(folder, files=WITH_A_LIBRARY)
    toy_matrix(folder, f"{LIBRARY}[[pytorch]]\n{entry}")


def run(site, folder, *more, expect=0):
    arguments = ["run", "--offline", "--run-dir", "run", *more]
    return fp8build(*arguments, cwd=folder, env=site.env, expect=expect)


def value(site, *options):
    module = f"toy/1.0{'' if site.hierarchical else f'-{site.toolchain}'}-PyTorch-1.11.0"
    return site.shell(f"module load {module}; python -c 'import toy; print(toy.VALUE)'", *options)


def with_the_tools_wheels(tree, prefix):
    shutil.copytree(prefix / "sources/f/fp8build-tools", tree / "sources/f/fp8build-tools")


def test_a_source_build_gets_the_patches_in_a_hierarchy_of_tcl_modules(
    oldest, tools, sources, tmp_path
):
    site = ToySite(tmp_path, oldest, tools["EnvironmentModules"], "HierarchicalMNS")
    files = open_source(sources["1.13.1"]).read([PREPACK, EXTENSION]).files
    site.give_pytorch_a_source({name: file.content for name, file in files.items()})
    with_the_tools_wheels(site.root, oldest.prefix)
    project(tmp_path, f'from = "easyconfig"\neasyconfig = "{site.pytorch}"')

    assert "1 of 1 cells passed" in run(site, tmp_path).stdout

    (pytorch,) = (site.root / "software/PyTorch").iterdir()
    assert "weight_fp32" in (pytorch / PREPACK).read_text()
    assert "'9.0a'" in (pytorch / EXTENSION).read_text()
    hooks = json.loads((site.root / "fp8build/source-hooks/fp8build_hooks.json").read_text())
    assert hooks["exclusions"][0]["test"] == "distributed/test_distributed_spawn"
    file = site.root / f"modules/all/Compiler/GCCcore/{site.gcc}/toy/1.0-PyTorch-1.11.0"
    assert file.read_text().startswith("#%Module")
    assert value(site) == "1\n"

    work = write_files(tmp_path / "empty", {".keep": ""})
    listed = fp8build("init", cwd=work, env=site.env).stdout
    assert f"fp8ext/0.1.0-{site.toolchain}-PyTorch-1.11.0" in listed


@pytest.mark.long
@pytest.mark.parametrize(
    ("tool", "scheme", "apart"),
    [
        ("Lmod", "HierarchicalMNS", False),
        ("Lmod", "HierarchicalMNS", True),
        ("EnvironmentModules", "HierarchicalMNS", False),
        ("EnvironmentModules", "EasyBuildMNS", True),
    ],
)
def test_a_rebuild_stays_out_of_sight_until_it_passes(oldest, tools, tmp_path, tool, scheme, apart):
    site = ToySite(tmp_path, oldest, tools[tool], scheme)
    site.install(site.pytorch)
    tree = tmp_path / "own" if apart else site.root
    with_the_tools_wheels(tree, oldest.prefix)
    project(tmp_path, f'from = "easyconfig"\neasyconfig = "{site.pytorch}"')
    before = content_of(site.root / "modules")

    assert [name.partition("/")[0] for name in built(run(site, tmp_path, "--prefix", tree))] == [
        "core",
        "fp8build-tools",
        "toy",
    ]
    assert before.items() <= content_of(site.root / "modules").items()
    assert (content_of(site.root / "modules") == before) is apart

    test = "import toy\ndef test_it(): assert toy.VALUE == 3"
    write_files(tmp_path / "src", {"core/core.c": "int value(void) { return 2; }\n"})
    write_files(tmp_path, {"test_new.py": test})
    matrix = (tmp_path / "matrix.toml").read_text().replace('["tests"]', '["test_new.py"]')
    write_files(tmp_path, {"matrix.toml": matrix})
    run(site, tmp_path, "--prefix", tree, expect=1)
    assert "assert 2 == 3" in cells(tmp_path)[0]["tests"][0]["message"]
    assert value(site, "--prefix", tree) == "1\n"

    write_files(tmp_path, {"test_new.py": test.replace("3", "2")})
    assert built(run(site, tmp_path, "--prefix", tree)) == []
    assert value(site, "--prefix", tree) == "2\n"


@pytest.mark.long
def test_a_source_build_that_needs_rust_goes_through_the_proxy(oldest, tools, tmp_path):
    site = ToySite(tmp_path, oldest, tools["Lmod"])
    site._write("Rust", "1.78.0", ["touch rustc", f"env | tee {tmp_path}/seen"], "lang")
    site._pytorch["builddependencies"].append(("Rust", "1.78.0"))
    site._write("PyTorch", "1.11.0", **site._pytorch)
    with_the_tools_wheels(site.root, oldest.prefix)
    project(tmp_path, f'from = "easyconfig"\neasyconfig = "{site.pytorch}"')
    refusal = f"eb cannot build Rust-1.78.0-{site.toolchain}.eb offline"
    assert refusal in run(site, tmp_path, expect=3).stdout
    assert refusal in fp8build("fetch", cwd=tmp_path, env=site.env).stderr

    env = {**site.env, "HTTPS_PROXY": "me:zq81hfk2@localhost:9", "SSL_CERT_DIR": "/site/ca"}
    fp8build("build", "--run-dir", "run", cwd=tmp_path, env=env)

    seen = (tmp_path / "seen").read_text()
    assert all(f"{name}={env[name]}\n" in seen for name in ("HTTPS_PROXY", "SSL_CERT_DIR"))
    files = {**content_of(site.root / "software/Rust"), **content_of(tmp_path / "run")}
    assert [path for path, text in files.items() if b"zq81hfk2" in text] == []


@pytest.mark.long
def test_fp8ext_with_cuda_on_a_toolchain(oldest, tools, tmp_path):
    """From the templates that give the site matrix's recipes for foss."""
    site = ToySite(tmp_path, oldest, tools["Lmod"], cuda=True)
    site.install(site.pytorch)
    with_the_tools_wheels(site.root, oldest.prefix)
    fp8build("init", cwd=tmp_path, env=site.env)

    run(site, tmp_path)

    (cell,) = cells(tmp_path)
    assert cell["module"] == f"fp8ext/0.1.0-{site.toolchain}-PyTorch-1.11.0{site.suffix}"
    assert cell["build"]["architectures"] == ["sm_80", "sm_89", "sm_90"]
    passed = {
        test["id"].partition("::")[0] for test in cell["tests"] if test["outcome"] == "passed"
    }
    assert {f"fp8ext/testing/test_{name}.py" for name in ("values", "linear", "training")} <= passed
    assert "in use" in site.shell(f"module load {cell['module']}; python -m fp8ext")


@pytest.mark.long
def test_wheels_on_a_toolchain(oldest, tools, tmp_path):
    site = ToySite(tmp_path, oldest, tools["Lmod"])
    with_the_tools_wheels(site.root, oldest.prefix)
    (site.root / "sources/p").symlink_to(oldest.prefix / "sources/p")
    entry = f'from = "wheel"\nversion = 1.11\npython = 3.10\ntoolchain = "GCCcore/{site.gcc}"'
    project(tmp_path, entry)
    run(site, tmp_path)
    assert cells(tmp_path)[0]["module"] == f"toy/1.0-{site.toolchain}-PyTorch-1.11.0-whl"

    project(tmp_path, entry.replace("3.10", "3.12"))
    assert "has no Python 3.12" in run(site, tmp_path, expect=1).stdout


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["EasyBuildMNS", "HierarchicalMNS"])
def test_a_host_with_only_environment_modules(lab, prefix, tools, tmp_path, scheme):
    tree = seeded_prefix(tmp_path / "prefix", prefix)
    (tree / "fp8build/host/Lmod-8-host.json").unlink()
    lab.project(tmp_path, "toy")
    env = {"MODULES_CMD": tools["EnvironmentModules"], "EASYBUILD_MODULE_NAMING_SCHEME": scheme}
    fp8build("run", "--offline", cwd=tmp_path, env=env)
    core = "Core" if scheme == "HierarchicalMNS" else ""
    assert (tree / "modules/all" / core / "toy/1.0-PyTorch-1.11.0-lab").is_file()
    del env["MODULES_CMD"]  # the tree keeps to its tool
    assert built(fp8build("run", "--offline", cwd=tmp_path, env=env)) == []

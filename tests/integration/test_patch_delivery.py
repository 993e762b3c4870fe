"""How patches reach a PyTorch: in a wheel's module, by a hotfix, and through hooks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fp8build.patches.snapshot import open_source
from fp8build.sources.tree import write_tree
from lab import built
from support import (
    FP16,
    HOPPER,
    OLD_ENTRY,
    PATCHES,
    PKG_RESOURCES,
    PREPACK,
    diff,
    fp8build,
    new_shell,
    seeded_prefix,
    toml,
    toy_matrix,
    toy_source,
    write_files,
)

DEBIAN = '[[pytorch]]\nfrom = "interpreter"\ninterpreter = "/usr/bin/python3"\nname = "debian"\n'
EXTENSION = "torch/utils/cpp_extension.py"


def site_catalog(folder, name, patch, reproducer=None, pytorch=">=1.11,<2"):
    keys = {"file": name, "pytorch": pytorch, "fixes": f"what {name} fixes"}
    files = {name: patch}
    if reproducer is not None:
        keys["reproducer"], files[f"{name}.py"] = f"{name}.py", reproducer
    path = write_files(folder / "patches", files) / "patches.toml"
    path.write_text(
        f"{path.read_text() if path.exists() else 'format = 1'}\n[[patch]]\n{toml(**keys)}"
    )


def test_a_wheel_s_module_has_the_python_patches(oldest, tmp_path):
    oldest.shell(f"python {PATCHES}/reproduce_hopper.py")
    new = tmp_path / "new"
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", new, "setuptools>=82"]
    assert subprocess.run(install, capture_output=True).returncode == 0
    code = f"""
        import sys
        sys.path[:] = [{str(new)!r}, *(p for p in sys.path if "/software/Python/" not in p)]
        sys.meta_path[:] = [f for f in sys.meta_path if "Distutils" not in type(f).__name__]
        import importlib.util, torch.utils.cpp_extension as it
        print(importlib.util.find_spec("pkg_resources"), it.packaging.version.parse("11.8").minor)
        """
    assert oldest.python(code).split()[-2:] == ["None", "8"]


@pytest.mark.long
def test_debian_s_torch_fails_and_passes_with_the_hotfix(prefix, sources, tmp_path):
    own = seeded_prefix(tmp_path / "prefix", prefix)
    shutil.copy(sources["1.13.1"], own / "sources")
    test = f"import runpy\ndef test_fp16(): runpy.run_path('{PATCHES}/reproduce_fp16_prepack.py')"
    toy_source(tmp_path, files={"tests/test_fp16.py": test})
    toy_matrix(tmp_path, DEBIAN)
    said = fp8build("doctor", cwd=tmp_path).stdout
    assert "warning  PyTorch debian has a bug: without FBGEMM" in said
    assert said.count("Give its entry hotfix = true") == 3

    toy_matrix(tmp_path, DEBIAN + "hotfix = true\n")
    assert fp8build("doctor", cwd=tmp_path).stdout.count("fixes it") == 3
    result = fp8build("patches", "hotfix", "--offline", cwd=tmp_path)
    assert built(result)[-1] == "PyTorch-hotfix/1.13.0-debian"

    load = f"{fp8build('env').stdout}\nmodule load"
    fp16 = f"python {PATCHES}/reproduce_fp16_prepack.py"
    assert "is packed wrongly" in new_shell(f"{load} PyTorch/1.13.0-debian\n{fp16}", expect=1)
    for script in PATCHES.glob("*.py"):
        assert "Overriding" not in new_shell(f"{load} PyTorch-hotfix\npython {script} 2>&1")
    headers = "import torch.utils.cpp_extension as it; print(it.include_paths()[0])"
    assert Path(
        new_shell(f"{load} PyTorch-hotfix\npython -c '{headers}'").split()[-1], "ATen"
    ).exists()

    result = fp8build("run", "--offline", cwd=tmp_path)
    assert built(result) == ["toy/1.0-PyTorch-1.13.0-debian"]
    assert "2 passed" in result.stdout

    other = write_files(tmp_path / "other", {"torch/__init__.py": ""})
    said = new_shell(f"{load} PyTorch-hotfix\npython -c 'import torch' 2>&1", cwd=other)
    assert "it was built for another torch" in said


@pytest.mark.long
def test_prove_on_a_real_wheel_and_on_debian_s_torch(prefix, sources):
    more = ["--interpreter", "/usr/bin/python3", "--source", sources["1.13.1"]]
    result = fp8build("patches", "prove", "--json", "--offline", "--prefix", prefix, *more)
    verdicts = {(row["patch"], row["pytorch"]): row["verdict"] for row in json.loads(result.stdout)}
    assert verdicts.pop((FP16.name, "1.11.0")) == "not-run"  # that wheel has FBGEMM
    assert list(verdicts.values()) == ["proved"] * 5


@pytest.mark.parametrize(
    ("reproducer", "code", "said"),
    [
        ("import torch.added; assert torch.added.VALUE", 0, "No module named 'torch.added'"),
        ("import torch", 1, "passes without the patch too"),
        ("import torch.added; assert not torch.added.VALUE", 1, "does not pass with the patch"),
        (None, 3, "it has no reproducer"),
    ],
)
def test_prove_judges_a_site_s_reproducer(tmp_path, reproducer, code, said):
    site_catalog(tmp_path, "new.patch", diff("torch/added.py", "", "VALUE = 1\n"), reproducer)
    arguments = ["patches", "prove", "new.patch", "--interpreter", "/usr/bin/python3"]
    assert said in fp8build(*arguments, cwd=tmp_path, expect=code).stdout


def test_nothing_to_prove_on_is_exit_3(tmp_path):
    said = fp8build("patches", "prove", cwd=tmp_path, expect=3).stdout
    assert said.count("there is no PyTorch in its range") == 3


def test_recipes_check_names_a_lacking_patch(upstream, tmp_path):
    toy_source(tmp_path)
    toy_matrix(tmp_path, OLD_ENTRY)
    fp8build("recipes", cwd=tmp_path)
    site_catalog(tmp_path, "site.patch", diff("torch/added.py", "", "A = 1\n"), pytorch="1.11")
    said = fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert "PyTorch-1.11.0-whl.eb lacks site.patch" in said
    fp8build("recipes", cwd=tmp_path)
    write_files(tmp_path, {"patches/site.patch": diff("torch/added.py", "", "A = 2\n")})
    said = fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert "has another checksum for site.patch" in said
    fp8build("recipes", cwd=tmp_path)

    # A recipe of the site's own, which has upstream's patch for the fp16 fault until it is dropped.
    theirs = "    'PyTorch-1.11.0_fix-fp16-quantization-without-fbgemm.patch',\n"
    text = (upstream / "PyTorch-1.12.1-foss-2022a.eb").read_text().partition("checksums = [")[0]
    text += f"patches += {[HOPPER.name, PKG_RESOURCES.name]}"
    recipe = tmp_path / "easyconfigs/p/PyTorch/PyTorch-1.12.1-foss-2022a.eb"
    recipe.write_text(text)
    fp8build("recipes", "--check", cwd=tmp_path)
    recipe.write_text(text.replace(theirs, ""))
    said = fp8build("recipes", "--check", cwd=tmp_path, expect=1).stdout
    assert f"{recipe.name} lacks {FP16.name}" in said


def test_a_stale_patch_for_a_wheel_fails_before_any_build(prefix, tmp_path):
    own = seeded_prefix(tmp_path / "prefix", prefix)
    for wheel in prefix.glob("sources/p/PyTorch/*.whl"):
        (own / "sources/p/PyTorch").mkdir(parents=True, exist_ok=True)
        (own / "sources/p/PyTorch" / wheel.name).symlink_to(wheel)
    toy_source(tmp_path)
    toy_matrix(tmp_path, OLD_ENTRY)
    stale = diff(EXTENSION, "import  copy\nimport  glob\n", "import  copy\nimport  glob, os\n")
    site_catalog(tmp_path, "stale.patch", stale)
    for command in ("run", "build"):
        result = fp8build(command, "--offline", cwd=tmp_path, expect=1)
        assert "stale.patch does not apply to torch-1.11.0" in result.stderr
        assert f"{EXTENSION}: hunk 1 (line 1) does not match" in result.stderr
        assert built(result) == []


def test_hooks_carry_the_patches_into_a_source_build(prefix, sources, upstream, tmp_path):
    """A build that only installs the patched files stands in for one of hours."""
    write_tree(
        open_source(sources["1.13.1"]).read([PREPACK, EXTENSION]).files, tmp_path / "pytorch"
    )
    digest = new_shell("tar cf pytorch.tar pytorch; sha256sum pytorch.tar", cwd=tmp_path).split()[0]
    theirs = Path(shutil.copy(next(upstream.glob("PyTorch-1.11.0_fix-fp16*")), tmp_path))
    for version, patches in {"1.13.0": [], "1.13.1": [theirs.name], "2.2.0": []}.items():
        recipe = f"""
            easyblock = 'Tarball'
            name, version, homepage, description = 'PyTorch', '{version}', '-', '-'
            toolchain = SYSTEM
            sources, patches, checksums = ['pytorch.tar'], {patches}, ['{digest}']
            sanity_check_paths = {{'files': ['{PREPACK}'], 'dirs': []}}
            """
        write_files(tmp_path, {f"PyTorch-{version}.eb": recipe})
    site = f"def end_hook():\n    open('{tmp_path}/site-ran', 'w').close()\n"
    env = {"EASYBUILD_HOOKS": write_files(tmp_path, {"site.py": site}) / "site.py"}
    hooks = fp8build("hooks", cwd=tmp_path, env=env).stdout.strip()

    setup = fp8build("env", "--eb", "--prefix", prefix).stdout
    eb = f"eb --prefix {tmp_path}/eb --sourcepath {tmp_path} --hooks {hooks}"
    new_shell(f"{setup}\n{eb} PyTorch-*.eb", cwd=tmp_path)

    def has(version, path, text):
        return text in (tmp_path / "eb/software/PyTorch" / version / path).read_text()

    versions = ("1.13.0", "1.13.1", "2.2.0")
    assert [has(version, PREPACK, "weight_fp32") for version in versions] == [True, False, False]
    assert [has(version, EXTENSION, "'9.0a'") for version in versions] == [True, True, False]
    assert (tmp_path / "site-ran").exists()

    Path(hooks).with_name(FP16.name).write_text(FP16.read_text().replace("Owns", "owns"))
    said = new_shell(f"{setup}\n! {eb} --rebuild PyTorch-1.13.0.eb 2>&1", cwd=tmp_path)
    assert f"Checksum verification for {Path(hooks).with_name(FP16.name)}" in " ".join(said.split())

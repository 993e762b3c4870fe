"""Generated recipes under stock eb's checks for contributions."""

import shlex

import pytest

from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.util.errors import Failed
from stock_eb.site import Site
from support import (
    PREFIX,
    ROOT,
    WHEEL_ENTRY,
    diff,
    fp8build,
    new_shell,
    toy_matrix,
    toy_source,
    write_files,
)

PACKAGE = "easyconfigs/t/toy/toy-1.0-PyTorch-2.14.1-whl.eb"


def check_contrib(prefix, recipes, cwd):
    setup = fp8build("env", "--eb", "--prefix", prefix).stdout
    files = shlex.join(map(str, recipes))
    return new_shell(f"{setup}\neb --prefix {cwd} --check-contrib {files}", cwd=cwd)


def test_long_text_still_passes_check_contrib(prefix, tmp_path):
    toy_source(tmp_path, files={"setup.cfg": "[metadata]\ndescription = " + "Très long. " * 30})
    write_files(tmp_path / "src", {"second.py": ""})  # so that the recipe checks the package
    rest = f'[package.env]\nFLAGS = "{"-Wall " * 40}"\n{WHEEL_ENTRY}'
    address = "https://example.org/" + "long/" * 30
    keys = {"homepage": address, "source_urls": [address], "download_instructions": "Ask. " * 40}
    toy_matrix(tmp_path, rest, sanity=["echo " + "'quoted' " * 30], **keys)
    fp8build("recipes", cwd=tmp_path)
    assert "All contribution checks PASSed" in check_contrib(prefix, [PACKAGE], tmp_path)


def test_a_package_s_patch_goes_to_the_recipe_that_it_changes(prefix, tmp_path):
    toy_source(tmp_path, files={"in/core/CMakeLists.txt": "a\n"})
    core = diff("in/core/CMakeLists.txt", "a\n", "b\n")
    toy = diff("toy/__init__.py", "VALUE = 1\n", "VALUE = 2\n")
    write_files(tmp_path, {"core.patch": core, "toy.patch": toy, "both.patch": core + toy})
    rest = f'[[package.libraries]]\nname = "core"\nsource = "in/core"\n{WHEEL_ENTRY}'
    toy_matrix(tmp_path, rest, patches=["core.patch", "toy.patch"])
    fp8build("recipes", cwd=tmp_path)
    assert "('core.patch', 3)," in (tmp_path / "easyconfigs/c/core/core-1.0.eb").read_text()
    assert "patches = [\n    ('toy.patch', 1),\n]" in (tmp_path / PACKAGE).read_text()
    assert "All contribution checks PASSed" in check_contrib(prefix, [PACKAGE], tmp_path)
    toy_matrix(tmp_path, rest, patches=["both.patch"])
    assert "Split it" in fp8build("recipes", cwd=tmp_path, expect=2).stderr


@pytest.mark.long
def test_exported_and_bundled_recipes_pass_upstream_s_checks(tmp_path):
    own = ROOT / "examples/torch-scatter/matrix.toml"
    entry = (
        '[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "PyTorch-2.7.1-foss-2024a-CUDA-12.6.0.eb"'
    )
    write_files(tmp_path, {"matrix.toml": own.read_text().partition("[[pytorch]]")[0] + entry})
    tools = HostTools(Prefix.at(PREFIX / "stock-eb"))
    for path in (ROOT / "matrix.toml", tmp_path / "matrix.toml"):
        options = [
            "--export",
            tmp_path / "out",
            "--prefix",
            tools.prefix.root,
            "--pytorch",
            ">=2.1",
        ]
        fp8build("recipes", "--matrix", path, *options)
    recipes = sorted(map(str, (tmp_path / "out").rglob("*.eb")))
    assert len(recipes) == 15
    site = Site.create(tools, tmp_path / "site")
    assert "torch-scatter" in "".join(site.resolve("--robot", tmp_path / "out", *recipes))
    site.shell(check := f"eb --check-contrib --robot {tmp_path}/out {shlex.join(recipes)}")
    site.shell(f"sed -i 's/^checksums =/local_sums =/' {recipes[0]}")
    with pytest.raises(Failed, match="contribution checks FAILED"):
        site.shell(check)

"""What the generated easyconfigs say: capabilities, addresses, help, and the files made of them."""

import shutil

import pytest
import yaml

from fp8build.build import committed, export, hooks
from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.exclusions import built_in
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.recipes import amend
from fp8build.recipes.generate import committed_recipes, package_recipe
from fp8build.recipes.stacks import stacks_of
from fp8build.util.errors import BadInput
from stock_eb import index
from stock_eb.evidence import Evidence
from support import OLD_ENTRY, ROOT, WHEEL_ENTRY, toy_matrix, toy_source, write_files

NEW_ENTRY = f'{WHEEL_ENTRY}cuda = "13.0"\n'
FOSS_ENTRY = (
    '[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "PyTorch-1.13.1-foss-2022a-CUDA-11.7.0.eb"\n'
)
H100 = '[nodes.h100]\ncapability = "H100"\n'


def stack_of(folder, rest=NEW_ENTRY, for_any_site=False, **package):
    toy_source(folder)
    shutil.copytree(ROOT / "ci/locks", folder / "locks", dirs_exist_ok=True)
    matrix = load_matrix(toy_matrix(folder, rest, gpu_tests="*", **package))
    return stacks_of(matrix, Prefix.at(folder / "prefix"), for_any_site=for_any_site)[0]


def keys_of(text):
    exec(text, keys := {"SYSTEM": None, "SOURCE_TAR": None})
    return keys


@pytest.mark.parametrize(
    ("site", "rest", "own", "built"),
    [
        ("", NEW_ENTRY, None, "8.0 8.9 9.0"),
        ("8.6, 9.0a", NEW_ENTRY, None, "8.6 9.0a"),
        ("8.6, 9.0a", NEW_ENTRY, "10.0f; 8.0+PTX", "8.0 10.0f"),
        ("10.0f", NEW_ENTRY, None, "10.0"),
        ("9.0a", NEW_ENTRY + H100, None, "9.0a"),
        ("8.0", NEW_ENTRY + H100, None, "8.0 9.0"),
        ("3.5, 7.0, 8.0", NEW_ENTRY, None, "8.0"),
        ("7.0, 9.0a", FOSS_ENTRY, None, "7.0"),
        ("9.0a", FOSS_ENTRY, None, "8.0"),
    ],
)
def test_the_site_s_capabilities_hold_unless_the_matrix_names_its_own(
    tmp_path, monkeypatch, site, rest, own, built
):
    """A mock gives what eb --show-config would."""
    monkeypatch.setattr(easybuild, "is_configured", lambda: True)
    monkeypatch.setattr(easybuild, "site_config", lambda: {"cuda-compute-capabilities": site})
    monkeypatch.setattr(easybuild, "site_capabilities", easybuild.site_capabilities.__wrapped__)
    package = {"capabilities": own} if own else {}

    recipe = package_recipe(stack_of(tmp_path, rest, **package))
    assert keys_of(recipe.text)["cuda_compute_capabilities"] == built.split()
    recipe_capabilities = stack_of(tmp_path, rest, **package).capabilities
    stack = stack_of(tmp_path, rest, for_any_site=True, **package)
    assert stack.capabilities == (recipe_capabilities if own else stack.entry.capabilities)


def test_ptx_reaches_torch_and_a_suffix_needs_its_toolkit(tmp_path):
    stack = stack_of(tmp_path, capabilities=["9.0a+PTX", "8.0", "8.0+ptx"])
    options = keys_of(package_recipe(stack).text)["preinstallopts"]
    assert options.count("+PTX") == 2
    assert '"8.0+PTX;' in options
    with pytest.raises(BadInput, match=r"CUDA 12\.8 cannot build for capability 10\.0f"):
        stack_of(tmp_path, NEW_ENTRY.replace("13.0", "12.8"), capabilities=["10.0f"])


def test_a_toolchain_s_cmake_gives_way_to_one_that_takes_the_suffix(tmp_path):
    entry = FOSS_ENTRY.replace("1.13.1-foss-2022a-CUDA-11.7.0", "2.1.2-foss-2022b-CUDA-12.0.0")
    found = [stack_of(tmp_path, entry, capabilities=name).cmake for name in ("9.0", "9.0a")]
    assert list(map(str, found)) == ["CMake/3.24.3-GCCcore-12.2.0", "CMake/3.25.1-host"]


def test_no_lock_of_a_toolchain_ships_since_a_site_s_easyconfig_may_differ():
    assert [path for path in (ROOT / "locks").iterdir() if '"cmake"' in path.read_text()] == []


def test_addresses_come_from_the_matrix_or_else_the_metadata(tmp_path):
    assert "source_urls" not in package_recipe(stack_of(tmp_path)).text
    write_files(tmp_path, {"src/setup.cfg": "[metadata]\nurl = https://example.org/own\n"})
    assert keys_of(package_recipe(stack_of(tmp_path)).text)["homepage"] == "https://example.org/own"
    given = {"homepage": "https://example.org", "source_urls": "https://example.org/v%(version)s"}
    keys = keys_of(package_recipe(stack_of(tmp_path, **given)).text)
    assert (keys["homepage"], keys["source_urls"]) == (
        given["homepage"],
        [f"{given['homepage']}/v1.0"],
    )


def test_the_help_names_gpus_that_pytorch_lacks_and_a_plain_check(tmp_path):
    stack = stack_of(tmp_path, OLD_ENTRY, sanity=['echo """ ]==] $x %s'])
    usage = keys_of(package_recipe(stack).text)["usage"]
    assert "This PyTorch has no code for 8.0, 8.9, 9.0" in usage
    assert usage.endswith("python -c 'import toy'")
    assert "no code" not in package_recipe(stack_of(tmp_path)).text


def test_wheels_on_a_toolchain_take_upstream_s_cuda(tmp_path):
    entry = f'{WHEEL_ENTRY.replace("3.11", "3.14")}toolchain = "foss/2026.1"\ncuda = "13.0.2"\n'
    recipes = committed_recipes(stack_of(tmp_path, entry))
    assert ("CUDA", "13.0.2", "", None) in keys_of(recipes[-1].text)["dependencies"]
    assert not any("-host" in recipe.text for recipe in recipes)


def test_extra_recipes_share_the_folder_and_must_agree(tmp_path):
    toy_source(tmp_path)
    other = toy_matrix(tmp_path, OLD_ENTRY).rename(tmp_path / "other.toml")
    path = toy_matrix(tmp_path)
    path.write_text(f'extra_recipes = "other.toml"\n{path.read_text()}')
    tools = HostTools(Prefix.at(tmp_path / "prefix"), offline=True)
    committed.update(load_matrix(path), tools)
    assert len(list(tmp_path.glob("easyconfigs/t/toy/*.eb"))) == 2
    assert committed.check(load_matrix(path), tools.prefix) == {}

    other.write_text(other.read_text().replace(OLD_ENTRY, f'sanity = "true"\n{WHEEL_ENTRY}'))
    with pytest.raises(BadInput, match=r"give toy/1.0-PyTorch-2.14.1-whl differently"):
        committed.update(load_matrix(path), tools)
    other.unlink()
    with pytest.raises(BadInput, match=r"other\.toml is not a file"):
        committed.check(load_matrix(path), tools.prefix)


def test_an_easystack_has_the_matrix_s_capabilities_and_an_edited_one_is_kept(tmp_path):
    stack, path = stack_of(tmp_path, capabilities=["9.0a"]), tmp_path / "stack.yaml"
    for _ in range(2):
        path.write_text(export.easystack(stack.matrix, [stack], path))
    options = {"options": {"cuda-compute-capabilities": "9.0a"}}
    assert yaml.safe_load(path.read_text()) == {
        "easyconfigs": [{f"{stack.module.stem}.eb": options}]
    }
    path.write_text(edited := path.read_text().replace("9.0a", "8.0"))
    with pytest.raises(BadInput, match="was not written by fp8build"):
        export.easystack(stack.matrix, [stack], path)
    assert path.read_text() == edited


def test_patches_and_exclusions_are_added_to_any_form_of_easyconfig(tmp_path):
    own, head = "a" * 64, "name, version = 'PyTorch', '1.13.1'\nsources = ['é.tar']\n"
    head += "homepage = description = '-'\ntoolchain = SYSTEM\n"
    forms = [
        "",
        f"patches = ['x.patch']  # é\nchecksums = ['{own}']\nmoduleclass = 'ai'\n",
        f"patches = [\n    ('x.patch', 1)  # [why]\n]\nchecksums = 2 * ['{own}']\n",
        f"patches = [('x.patch')]\npostinstallpatches = ['y.patch']\nchecksums = 3 * ['{own}']\n",
        "patches = []\nexcluded_tests = {'': ['x'], 'POWER': ['y']}\n",
        "local_all = ['x']\nexcluded_tests = {'': local_all}\n",
    ]
    paths = [tmp_path / f"{number}.eb" for number in range(len(forms))]
    write_files(tmp_path, {path.name: head + form for path, form in zip(paths, forms)})
    catalog, before = load_catalog(ROOT), read_easyconfigs(paths)
    for recipe in before:
        text = amend.with_patches(recipe.path.read_text(), recipe, recipe.lacking(catalog))
        recipe.path.write_text(amend.with_exclusions(text, built_in()))

    for old, new in zip(before, read_easyconfigs(paths)):
        assert new.checksums == {**old.checksums, **{p.name: [p.patch.sha256] for p in catalog}}
        assert len(new.patches) == len(old.patches) + 3
        assert new.excluded_tests == [*old.excluded_tests, "distributed/test_distributed_spawn"]


def test_the_index_and_the_list_for_the_hooks_are_current(tmp_path):
    stacks = committed.stacks_in_folder(load_matrix(ROOT / "matrix.toml"), Prefix.at(tmp_path))
    assert index.PATH.read_text() == index.text(stacks, Evidence.read()), "Run make recipes."
    assert (ROOT / "patches/fp8build_hooks.json").read_text() == hooks.shipped_settings()
    assert {stack.easybuild_version for stack in stacks} == {None, "4.9.4"}  # CI runs these two


def test_the_index_claims_nothing_without_evidence_for_that_text(tmp_path):
    stacks = committed.stacks_in_folder(load_matrix(ROOT / "matrix.toml"), Prefix.at(tmp_path))
    evidence = Evidence.read()
    for finding in (item for stages in evidence.findings.values() for item in stages.values()):
        finding.recipes = "another text"
    rows = [line for line in index.text(stacks, evidence).splitlines() if line.startswith("| [")]
    assert all(row.endswith("| no | no | no |") for row in rows)
    served = {row[3:].partition("]")[0]: row.split(" | ")[1] for row in rows}
    assert served["0.1.0-PyTorch-1.11.0-whl-CUDA-12.4"] == "none"
    assert served["0.1.0-PyTorch-1.11.0-conda-CUDA-12.4"] == "A100"
    assert served["0.1.0-foss-2022a-PyTorch-1.13.1-CUDA-11.7.0"] == "A100"
    assert served["0.1.0-foss-2023a-PyTorch-2.1.2-CUDA-12.1.1"] == "A100, H100"

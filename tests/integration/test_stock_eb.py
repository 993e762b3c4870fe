"""The committed easyconfigs and hooks, for an admin who has only EasyBuild."""

import re
import shutil
import subprocess

import pytest

from fp8build.build import committed
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.patches.snapshot import open_source
from fp8build.sources.tree import write_tree
from fp8build.util.errors import Failed
from stock_eb import checks
from stock_eb.site import Site
from support import FP16, HOPPER, PREFIX, PREPACK, ROOT, fp8build, write_files

TOOLS = HostTools(Prefix.at(PREFIX / "stock-eb"))
STACKS = committed.stacks_in_folder(load_matrix(ROOT / "matrix.toml"), TOOLS.prefix)
ON_TOOLCHAINS = {stack.entry.id: stack for stack in STACKS if stack.toolchain}
VERSIONS = [None, "4.9.4"]
each_easybuild = pytest.mark.parametrize("version", VERSIONS, ids=["5", "4"])


@pytest.fixture
def clone(tmp_path):
    """The files that git would check out."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file() and not name.startswith(("fp8build/", "tests/")):
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


@each_easybuild
def test_each_easyconfig_resolves_and_passes_check_contrib(clone, tmp_path, version):
    site = Site.create(TOOLS, tmp_path / "site", version)
    stacks = [stack for stack in STACKS if stack.easybuild_version == version]
    checks.resolve(site, stacks, clone)

    upstream = {path.stem for path in site.upstream.glob("p/PyTorch/*-CUDA-*.eb")}
    wanted = {name for name in upstream if not re.match(r"PyTorch-(0|1\.(\d|10))\.", name)}
    assert len(wanted) >= 8
    assert wanted <= {stack.entry.module.stem for stack in STACKS}


def test_make_dist_gives_eb_its_sources_and_refuses_other_ones(clone, tmp_path):
    site = Site.create(TOOLS, tmp_path / "site")
    site.shell("! python3 -c 'import fp8build' && make dist", clone)
    for name in ("f/fp8ext/fp8ext-0.1.0.tar", "f/fp8kernels/fp8kernels-0.1.0.tar"):
        assert (clone / "easyconfigs" / name).is_file()  # or eb would look for it on the network
    assert (clone / "easyconfigs/p/PyTorch" / HOPPER.name).read_text() == HOPPER.read_text()
    said = site.shell("eb --fetch easyconfigs/f/fp8{ext,kernels}/*-CUDA-13.0.eb", clone)
    assert "Build succeeded for 2 out of 2" in said

    write_files(clone, {"extension/kernels/stray.cpp": ""})
    with pytest.raises(Failed, match="extension/kernels/ is not the source"):
        site.shell("make dist", clone)


@each_easybuild
def test_the_committed_hooks_patch_a_build_and_keep_the_site_s(clone, sources, tmp_path, version):
    """A build that only installs the patched files stands in for make pytorch-source."""
    site, names = Site.create(TOOLS, tmp_path, version), [PREPACK, "torch/utils/cpp_extension.py"]
    write_tree(open_source(sources["1.13.1"]).read(names).files, tmp_path / "pytorch")
    recipe = f"""
        easyblock = 'Tarball'
        name, version, homepage, description = 'PyTorch', '1.13.1', '-', '-'
        toolchain = SYSTEM
        sources = ['pytorch.tar']
        sanity_check_paths = {{'files': ['{PREPACK}'], 'dirs': ['torch']}}
        """
    own = f"def end_hook():\n    open('{tmp_path}/site-ran', 'w').close()\n"
    config = f"[config]\nhooks = {tmp_path}/own.py\n"
    files = {"PyTorch-1.13.1.eb": recipe, "own.py": own, "site.cfg": config}
    write_files(tmp_path, files)

    hooks = f"--configfiles {tmp_path}/site.cfg --hooks clone/patches/fp8build_hooks.py"
    site.shell(f"tar cf pytorch.tar pytorch && eb {hooks} PyTorch-1.13.1.eb", tmp_path)

    assert "weight_fp32" in (tmp_path / "software/PyTorch/1.13.1" / PREPACK).read_text()
    assert (tmp_path / "site-ran").exists()


def test_eb_resolves_an_easystack(clone, tmp_path):
    site, options = Site.create(TOOLS, tmp_path / "site"), ["--prefix", TOOLS.prefix.root]
    options += ["--pytorch", "1.11.0", "--pytorch", "2.1.2-2022b", "--offline"]
    said = fp8build("recipes", "--easystack", "ours.yaml", *options, cwd=clone)
    assert said.stdout == "wrote: ours.yaml\n"
    assert "1.11.0 is left out: it needs EasyBuild 4.9.4" in said.stderr

    (command,) = re.findall(r"(?m)^#   eb (.*)", (clone / "ours.yaml").read_text())
    found = site.resolve(*command.split(), cwd=clone)
    assert {module for module in found if module.startswith("fp8ext/")} == {
        "fp8ext/0.1.0-PyTorch-1.11.0-whl-CUDA-12.4",
        "fp8ext/0.1.0-PyTorch-1.11.0-conda-CUDA-12.4",
        "fp8ext/0.1.0-foss-2022b-PyTorch-2.1.2-CUDA-12.0.0",
    }


def test_an_export_adds_to_upstream_s_pytorch_only_what_it_lacks(tmp_path):
    site, out = Site.create(TOOLS, tmp_path / "site"), tmp_path / "out"
    name = "p/PyTorch/PyTorch-2.1.2-foss-2023a-CUDA-12.1.1.eb"
    write_files(out, {name: (site.upstream / name).read_text()})  # as in a clone of upstream
    fp8build("recipes", "--export", out, "--prefix", TOOLS.prefix.root, "--offline")

    amended = read_easyconfigs(sorted(out.glob("p/PyTorch/*.eb")))
    assert {recipe.version for recipe in amended} == {
        "1.11.0",
        "1.12.0",
        "1.12.1",
        "1.13.1",
        "2.1.2",
    }
    for recipe in amended:
        assert list(recipe.patch_problems(load_catalog(ROOT))) == []
        assert recipe.checksum_count == len(recipe.sources) + len(recipe.patches)
        assert "distributed/test_distributed_spawn" in recipe.excluded_tests
    assert (out / "p/PyTorch" / HOPPER.name).read_text() == HOPPER.read_text()
    assert not (out / "p/PyTorch" / FP16.name).exists()  # upstream has its equal
    theirs, ours = ((top / name).read_text().splitlines() for top in (site.upstream, out))
    added = [line for line in ours if line not in theirs]
    assert [line for line in ours if line not in added] == theirs
    assert len(added) == 7  # two patches, their checksums, and the seal
    site.shell(f"eb --check-contrib --robot out out/{name}", tmp_path)


@pytest.mark.long
def test_the_readme_s_section_builds_for_9_0a_and_no_other(clone):
    page = (ROOT / "README.md").read_text().partition("## Build with stock EasyBuild")[2]
    stack = ON_TOOLCHAINS["2.1.2"]
    site, _ = checks.stand_in_site(TOOLS, stack)
    assert "in use" in site.shell(re.findall(r"(?s)```sh\n(.*?)```", page)[0], clone)

    kernels = stack.libraries[0].recipe_path.name
    options = [kernels, "--rebuild", "--cuda-compute-capabilities=9.0a"]
    assert checks.build(site, stack, *options) == ["sm_90a"]
    said = site.shell(f"module help {stack.module} 2>&1")
    assert "compute capabilities 9.0a " in said
    assert "python -m fp8ext" in said


@pytest.mark.long
@pytest.mark.parametrize("stack", STACKS[:2], ids=lambda stack: stack.entry.id)
def test_the_easyconfigs_without_a_toolchain_find_the_host_s_tools(prefix, clone, tmp_path, stack):
    site, host = Site.create(TOOLS, tmp_path / "site"), HostTools(Prefix.at(prefix))
    programs = [call[0] for t in stack.host_tools for call in host.require(t).programs.values()]
    folders = ":".join(program.rpartition("/")[0] for program in programs)
    (site.root / "sources").symlink_to(prefix / "sources")

    eb = f"PATH=$PATH:{folders} eb --robot easyconfigs {stack.module.stem}.eb"
    site.shell(f"make dist\n{eb}", clone)

    assert "in use" in site.shell(f"module load {stack.module}\npython -m fp8ext", site.root)

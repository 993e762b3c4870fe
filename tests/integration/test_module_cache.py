"""A published module is visible through the site's cache."""

import subprocess
from dataclasses import replace

from fp8build.host import module_cache
from fp8build.host.naming import ModuleNaming
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from support import mock_program, new_shell, write_files


def test_lmod_s_spider_cache(lab, tmp_path):
    lmod = (tools := HostTools(Prefix.at(lab.prefix))).require(tools.module_tool).program
    rc = f'scDescriptT = {{{{dir = "{tmp_path}/cache", timestamp = "{tmp_path}/stamp"}}}}'
    write_files(tmp_path, {"lmodrc.lua": rc, "others/other/1.lua": ""})
    paths = f"{tmp_path}/others:{lab.prefix}/modules/all"
    update = lmod.resolve().with_name("update_lmod_system_cache_files")
    subprocess.run([update, "-d", "cache", "-t", "stamp", paths], cwd=tmp_path, check=True)

    lab.project(tmp_path, "cached")
    lab.run(tmp_path, "build", env={"LMOD_RC": tmp_path / "lmodrc.lua"})
    user = (
        f"HOME={tmp_path} LMOD_RC=lmodrc.lua LMOD_CACHED_LOADS=yes MODULEPATH={paths} {lmod} bash"
    )
    assert "cached/1.0" in new_shell(f"{user} --terse avail 2>&1", cwd=tmp_path)
    assert "EBROOTCACHED" in new_shell(f"{user} load cached", cwd=tmp_path)
    assert "other/1" in (tmp_path / "cache/spiderT.lua").read_text()


def test_the_cache_of_a_mock_of_environment_modules(tmp_path):
    """Its cache came with 5.3, which neither Debian 12 nor conda-forge has."""
    prefix = replace(Prefix.at(tmp_path), naming=ModuleNaming("EnvironmentModules", "Tcl"))
    write_files(prefix.module_path, {"Core/.modulecache": "", "Compiler/GCC/12/a/1": ""})
    tool = mock_program(tmp_path, "modulecmd", 'echo "ERROR: $*" >&2; exit 1')
    (why,) = module_cache.refresh(prefix, tool)
    assert why.endswith(f"was not refreshed: ERROR: bash cachebuild {prefix.module_path}/Core")

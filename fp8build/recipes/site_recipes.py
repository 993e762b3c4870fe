"""The site's and upstream's recipes that an entry depends on: a toolchain, or PyTorch itself."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.host.naming import FLAT, HIERARCHICAL, root_in
from fp8build.host.requirements import CMake
from fp8build.host.tools import HostTools
from fp8build.patches.easyconfig import read_easyconfig_text
from fp8build.sources import upstream
from fp8build.sources.locks import ToolchainLock
from fp8build.util import progress
from fp8build.util.errors import BadInput, Failed, Unavailable


@dataclass
class SiteRecipes:
    tools: HostTools
    target: Module
    key: str  # of the entry, which names the target
    key_error: Callable[[str, str], BadInput]  # makes the error for a key of the entry
    folder: Path | None = None  # to look in first
    easybuild_version: str | None = None  # for an archived recipe

    @functools.cached_property
    def venv(self) -> easybuild.EasyBuildVenv | None:
        """The EasyBuild that an archived recipe needs. It is installed on first use."""
        version = self.easybuild_version
        return upstream.easybuild_venv(self.tools, version) if version else None

    @functools.cached_property
    def robot_paths(self) -> list[Path]:
        """The site's robot paths, plus upstream's easyconfigs if those lack the target."""
        prefix, offline, target = self.tools.prefix, self.tools.offline, self.target
        scheme = easybuild.site_config().get("module-naming-scheme", FLAT)
        if scheme not in (FLAT, HIERARCHICAL):
            cause = f"EasyBuild is set to {scheme}, in which fp8build cannot find {target}."
            raise Unavailable(f'{cause}\nUse {FLAT} or {HIERARCHICAL}, or from = "interpreter".')
        listed = [self.folder] if self.folder else []
        if self.easybuild_version:
            listed.append(upstream.easyconfigs(prefix, self.easybuild_version, offline=offline))
        listed += easybuild.robot_paths()
        toolchain = target.toolchain.module if target.toolchain else target
        if not all(upstream.find_recipes(listed, module) for module in (target, toolchain)):
            listed.append(upstream.easyconfigs(prefix, easybuild.version(), offline=offline))
        # Last, the copies that eb keeps of whatever it has installed.
        prefixes = [*(root.parent.parent for root in prefix.all_module_paths), prefix.root]
        kept = [folder / "ebfiles_repo" for folder in prefixes]
        root = root_in(prefix.visible_file(target))
        kept += [root / "easybuild"] if root else []
        return list(dict.fromkeys(path for path in [*listed, *kept] if path.is_dir()))

    def download(self) -> tuple[list[Path], easybuild.EasyBuildVenv | None]:
        """Return the robot paths and the EasyBuild that a build will need."""
        return self.robot_paths, self.venv

    def find(self, module: Module) -> Path:
        for path in upstream.find_recipes(self.robot_paths, module):
            return path
        advice = "Correct the name, or add its folder to EasyBuild's robot-paths."
        if not self.easybuild_version:
            advice += ' For an archived one, add easybuild = "4.9.4".'
        message = f"neither the site nor upstream has {module.stem}.eb.\n{advice}"
        raise self.key_error(self.key, message)

    def resolve(self, python_minor: str, toolkit: str | None) -> ToolchainLock:
        """Ask eb for the target's dependencies, and lock those that the package needs."""
        recipe = self.find(self.target)
        with progress.step(f"Resolving {recipe.name}"):
            modules_cmd = self.tools.provide(self.tools.module_tool).program
            eb = easybuild.EbQuery(self.tools.prefix, self.robot_paths, modules_cmd, self.venv)
            names = eb.resolve([recipe])
        parts = list(filter(None, map(Module.of_easyconfig, names)))
        toolchains = {part.stem for part in parts if not part.suffix}

        def choose(name: str, start: str = "") -> Module | None:
            """Return one that the recipe uses anyway, or else any for one of its toolchains."""
            files = upstream.find_recipes(self.robot_paths, Module(name, ""), f"{name}-{start}*.eb")
            others = filter(None, (Module.of_easyconfig(path.name) for path in files))
            compatible = [module for module in others if str(module.toolchain) in toolchains]
            return _newest(parts, name, start) or _newest(compatible, name, start)

        python = choose("Python", f"{python_minor or 3}.")
        if python is None:
            message = f"{self.target} has no Python {python_minor or 3}.\nName the one that it has."
            raise self.key_error("python", message)
        cmake = choose("CMake", "3.") or choose("CMake")
        cuda = _newest(parts, "CUDA", f"{toolkit}.") if toolkit else None
        if toolkit and not cuda:
            raise Failed(f"{recipe.name} does not depend on CUDA {toolkit}.\nCorrect its name.")
        gcc, bundle = _newest(parts, "GCCcore"), _newest(parts, "SciPy-bundle")
        listed = read_easyconfig_text(self.find(bundle)) if bundle else ""
        numpy = re.search(r"\('numpy', '([\d.]+)'", listed)
        return ToolchainLock(
            format=1,
            python=python,
            cmake=cmake if cmake and _version(cmake) >= _version(CMake().module) else None,
            cuda=cuda,
            gcc=gcc.version if gcc else None,
            numpy=numpy[1] if numpy else None,
        )


def _version(module: Module) -> Version:
    try:
        return Version(module.version)
    except InvalidVersion:
        return Version("0")


def _newest(modules: Iterable[Module], name: str, start: str = "") -> Module | None:
    plain = [m for m in modules if m.name == name and not m.suffix]
    return max((m for m in plain if m.version.startswith(start)), key=_version, default=None)

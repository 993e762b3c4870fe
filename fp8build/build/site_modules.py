"""The modules that an entry stands on and whose recipes are not fp8build's: a toolchain, its
Python and CMake, and a PyTorch built from source. What the site has is used as it is."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.build import hooks
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.host.naming import FLAT, HIERARCHICAL, root_in
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import CMake, Python, module_tool
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Matrix, PyTorchEntry
from fp8build.patches.catalog import load_catalog
from fp8build.sources import upstream
from fp8build.sources.locks import ToolchainLock
from fp8build.util import progress
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.files import read_text

_NETWORK = re.compile(r"(?i)(https?|ftp|no)_proxy|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE")
# eb has no switch for this. Python gives up on such a proxy before it opens a socket.
_NO_NETWORK = {f"{scheme}_proxy": "offline://offline" for scheme in ("http", "https", "ftp")}


class Base:
    def __init__(
        self, matrix: Matrix, entry: PyTorchEntry, prefix: Prefix, host: HostTools, *, offline: bool
    ) -> None:
        self._matrix, self._entry, self._prefix = matrix, entry, prefix
        self._host, self._offline = host, offline
        toolchain = entry.toolchain.module if entry.toolchain else entry.module
        self._top = entry.module if entry.easyconfig else toolchain

    @functools.cached_property
    def release(self) -> easybuild.EasyBuildVenv | None:
        def old_python() -> Path:
            return self._host.provide(Python("3.11"), offline=self._offline).program

        if version := self._entry.easybuild:
            return upstream.release(self._prefix, version, old_python, offline=self._offline)
        return None

    @functools.cached_property
    def robot_paths(self) -> list[Path]:
        """The site's; and upstream's, if those lack the entry's recipe."""
        config, entry, prefix = easybuild.site_config(), self._entry, self._prefix
        if config.get("module-naming-scheme", FLAT) not in (FLAT, HIERARCHICAL):
            raise Unavailable(
                f"EasyBuild is set to {config['module-naming-scheme']}, in which fp8build cannot "
                f'find {self._top}.\nUse {FLAT} or {HIERARCHICAL}, or from = "interpreter".'
            )
        own = [entry.easyconfig.parent] if entry.easyconfig and entry.easyconfig.parent.name else []
        if entry.easybuild:
            own.append(upstream.easyconfigs(prefix, entry.easybuild, offline=self._offline))
        listed = [*own, *easybuild.robot_paths()]
        toolchain = entry.toolchain.module if entry.toolchain else self._top
        if not all(upstream.find_recipes(listed, one) for one in (self._top, toolchain)):
            listed.append(upstream.easyconfigs(prefix, easybuild.version(), offline=self._offline))
        # Last, the copies that eb keeps of whatever it has installed.
        trees = [*(top.parent.parent for top in self._tops), prefix.root]
        kept = [tree / "ebfiles_repo" for tree in trees]
        root = root_in(prefix.visible_file(self._top))
        kept += [root / "easybuild"] if root else []
        return list(dict.fromkeys(path for path in [*listed, *kept] if path.is_dir()))

    def prepare(self) -> tuple[list[Path], easybuild.EasyBuildVenv | None]:
        """Downloads the recipes and the EasyBuild that a build will need."""
        return self.robot_paths, self.release

    @property
    def _tops(self) -> list[Path]:
        return list(dict.fromkeys([*self._prefix.module_paths, *self._prefix.site_modules]))

    @property
    def _module_path(self) -> list[Path]:
        return list(dict.fromkeys([*map(self._prefix.naming.entry, self._tops), *self._tops]))

    @property
    def _lmod(self) -> Path:
        return self._host.provide(module_tool(self._prefix.naming), offline=self._offline).program

    def _recipe(self, module: Module) -> Path:
        for path in upstream.find_recipes(self.robot_paths, module):
            return path
        way_out = "Correct the name, or add its folder to EasyBuild's robot-paths."
        if not self._entry.easybuild:
            way_out += ' For an archived one, add easybuild = "4.9.4".'
        key = "easyconfig" if self._entry.easyconfig else "toolchain"
        message = f"neither the site nor upstream has {module.stem}.eb.\n{way_out}"
        raise self._matrix.mistake(["pytorch", self._entry.index, key], message)

    def survey(self) -> ToolchainLock:
        """Asks eb what the entry's recipe or toolchain is made of."""
        entry, recipe = self._entry, self._recipe(self._top)
        with progress.step(f"Resolving {recipe.name}"):
            eb = easybuild.EbQuery(self._prefix, self.robot_paths, self._lmod, self.release)
            names = eb.resolve([recipe])
        parts = list(filter(None, map(Module.of_easyconfig, names)))
        toolchains = {part.stem for part in parts if not part.suffix}

        def choose(name: str, start: str = "") -> Module | None:
            """One that the recipe uses anyway, or else any for one of its toolchains."""
            files = upstream.find_recipes(self.robot_paths, Module(name, ""), f"{name}-{start}*.eb")
            others = filter(None, (Module.of_easyconfig(path.name) for path in files))
            fitting = [one for one in others if str(one.toolchain) in toolchains]
            return _newest(parts, name, start) or _newest(fitting, name, start)

        python = choose("Python", f"{entry.python or 3}.")
        if python is None:
            message = f"{self._top} has no Python {entry.python or 3}.\nName the one that it has."
            raise self._matrix.mistake(["pytorch", entry.index, "python"], message)
        cmake = choose("CMake", "3.") or choose("CMake")
        cuda = _newest(parts, "CUDA", f"{entry.cuda}.") if entry.easyconfig and entry.cuda else None
        if entry.easyconfig and entry.cuda and not cuda:
            raise Failed(f"{recipe.name} does not depend on CUDA {entry.cuda}.\nCorrect its name.")
        gcc, bundle = _newest(parts, "GCCcore"), _newest(parts, "SciPy-bundle")
        numpy = bundle and re.search(r"\('numpy', '([\d.]+)'", read_text(self._recipe(bundle)))
        return ToolchainLock(
            format=1,
            python=python,
            cmake=cmake if cmake and _order(cmake) >= _order(CMake().module) else None,
            cuda=cuda,
            gcc=gcc.version if gcc else None,
            numpy=numpy[1] if numpy else None,
        )

    def fetch(self, modules: Sequence[Module], eb_arguments: Sequence[str] = ()) -> None:
        """The sources of `modules`, and of all that they need and the site lacks."""
        network = {name: value for name, value in os.environ.items() if _NETWORK.fullmatch(name)}
        # eb's log lists the variables, and a proxy's may hold a password, so it is not kept.
        with tempfile.TemporaryDirectory() as logs:
            try:
                options = ["--stop=fetch", "--ignore-osdeps", *eb_arguments]
                variables = _NO_NETWORK if self._offline else network
                self._eb("Fetching sources for", modules, Path(logs), options, variables)
            except BuildFailed as error:
                where = " where there is a network" if self._offline else ""
                raise Unavailable(
                    f"eb lacks a source for {error.module}:\n{error.cause}\n"
                    f"Put it into {self._prefix.sources}, or run fp8build fetch{where}."
                ) from None

    def build(
        self, modules: Sequence[Module], logs: Callable[[], Path], eb_arguments: Sequence[str]
    ) -> None:
        """Adds them to the tree. No module is replaced, so users lose nothing if it fails."""
        arguments = [word for word in eb_arguments if word not in ("--rebuild", "--force", "-f")]
        self.fetch(modules, arguments)
        self._eb("Building", modules, logs() / self._top.stem, arguments, {})
        for module in modules:
            if root_in(self._prefix.visible_file(module)) is None:
                log = logs() / self._top.stem / "eb.out"
                raise BuildFailed(module, "eb ended well, but did not install it.", log)

    def _eb(
        self,
        doing: str,
        modules: Sequence[Module],
        logs: Path,
        arguments: Iterable[str],
        variables: Mapping[str, str],
    ) -> None:
        matrix, prefix, config = self._matrix, self._prefix, easybuild.site_config()
        own_hooks = hooks.write(
            prefix.state / "source-hooks",
            load_catalog(matrix.folder),
            Path(config["hooks"]) if config.get("hooks") else None,
            exclusions.for_source_builds(matrix),
        )
        *others, last = map(self._recipe, modules)
        with progress.step(f"{doing} {modules[-1]} and what it needs") as update:
            code = easybuild.build(
                last,
                prefix,
                robot_paths=self.robot_paths,
                # Others will use this PyTorch too, so the site's list comes first.
                capabilities=()
                if "cuda-compute-capabilities" in config
                else self._entry.capabilities,
                lmod=self._lmod,
                logs=logs,
                extra=[*map(str, others), f"--hooks={own_hooks}", *arguments],
                on_step=update,
                module_path=self._module_path,
                kind="of site",
                release=self.release,
                variables=variables,
            )
        if code:
            raise failure_in(logs, modules[-1], code, prefix.build)


def _order(module: Module) -> Version:
    try:
        return Version(module.version)
    except InvalidVersion:
        return Version("0")


def _newest(modules: Iterable[Module], name: str, start: str = "") -> Module | None:
    plain = [one for one in modules if one.name == name and not one.suffix]
    return max((one for one in plain if one.version.startswith(start)), key=_order, default=None)

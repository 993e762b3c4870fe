"""Keeps a folder of recipes up to date, in which people work too."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.patches.easyconfig import read_checksums, read_easyconfig_text
from fp8build.recipes import seal
from fp8build.recipes.layout import CHECKSUMS, checksums_text
from fp8build.recipes.render import MARK, Recipe
from fp8build.util.errors import BadInput
from fp8build.util.files import sha256, write_atomically

_DEPENDENCY = re.compile(r"^    \('(.+?)', '(.+?)'(?:, '(.*?)')?(?:, SYSTEM)?\),$", re.MULTILINE)
_VERSION = re.compile(r"^version = '(.*)'$", re.MULTILINE)
_SHA256 = re.compile(r"'[0-9a-f]{64}'")


class RecipeFolder:
    """Only a file that is still as fp8build wrote it is replaced or removed."""

    def __init__(self, root: Path, recipes: Sequence[Recipe], copies: Path | None = None) -> None:
        """`copies` is a prefix's folder with the recipes that it was last built from."""
        self._root, self._copies = root, copies
        self._recipes = {root / recipe.module.recipe_path: recipe for recipe in recipes}
        paths = filter(Path.is_file, root.glob("*/*/*.eb"))
        self._present = {path: read_easyconfig_text(path) for path in paths}

    def _is_ours(self, path: Path) -> bool:
        text = self._present[path].replace("\r\n", "\n")  # as git may check it out
        if seal.is_intact(path, text):
            return True
        # A file without a seal must be one that fp8build is known to have written.
        copy = self._copies and self._copies / path.relative_to(self._root)
        if copy and copy.is_file() and read_easyconfig_text(copy) == text:
            return True
        version = match[1] if (match := _VERSION.search(text)) else ""
        for own, recipe in self._recipes.items():
            now = recipe.module.version
            earlier = own.with_name(own.name.replace(f"-{now}", f"-{version}", 1))
            if path == earlier and (path == own or own not in self._present):
                found = _SHA256.sub("", text.replace(f"'{version}'", f"'{now}'"))
                if found in (_SHA256.sub("", form) for form in _unsealed_forms(recipe)):
                    return True
        return False

    def _unused(self) -> set[Path]:
        """Return the generated recipes that neither this matrix nor another package needs."""
        generated = {path for path, text in self._present.items() if text.startswith(MARK)}
        old = generated - self._recipes.keys()
        packages = {path.parent.name for path in self._recipes if _is_package(path)}
        own = {*packages, *(f"{name}-tests" for name in packages)}
        others = {path for path in old if path.parent.name not in own and _is_package(path)}
        edited = {path for path in old - others if not self._is_ours(path)}
        needed = _DEPENDENCY.findall("".join(self._present[path] for path in others | edited))
        return {p for p in old - others - edited if not any(_provides(p, *item) for item in needed)}

    def _checksum_files(self, unused: set[Path]) -> dict[Path, str | None]:
        """Return each checksums.json, with the entries that other recipes use or a person added."""
        files: dict[Path, str | None] = {}
        for folder in {path.parent for path in [*self._recipes, *unused]}:
            texts = {path: text for path, text in self._present.items() if path.parent == folder}
            going = {path for path in texts if path in unused or path in self._recipes}
            sums = dict(before := read_checksums(folder / CHECKSUMS))
            for name in before:
                users = {path for path, text in texts.items() if _uses(path, text, name)}
                if users and users <= going:
                    del sums[name]
            for path, recipe in self._recipes.items():
                sums.update(recipe.checksums if path.parent == folder else {})
            if sums != before:
                files[folder / CHECKSUMS] = checksums_text(sums) if sums else None
        return files

    def _plan(self) -> dict[Path, str | None]:
        """Return the new content of each file that is not up to date, or None to remove it."""
        stale = {
            path: seal.sealed(path, recipe.text)
            for path, recipe in self._recipes.items()
            if seal.body_of(self._present.get(path, "").replace("\r\n", "\n")) != recipe.text
        }
        unused = self._unused()
        return {**stale, **dict.fromkeys(sorted(unused)), **self._checksum_files(unused)}

    def differences(self) -> dict[Path, str]:
        """Mark each file that is not up to date as "missing", "stale" or "left over"."""
        return {
            path: "left over" if text is None else "stale" if path.exists() else "missing"
            for path, text in self._plan().items()
        }

    def update(self) -> dict[Path, str]:
        """Bring the folder up to date, and return what was done to each file that differed."""
        plan = self._plan()
        refuse_to_replace(
            [p for p in self._recipes if p in plan and p.exists() and not self._is_ours(p)]
        )
        self._write_recipes()
        for path, text in plan.items():
            if text is None:
                path.unlink()
                with contextlib.suppress(OSError):  # the folder may have other files
                    path.parent.rmdir()
            elif path.suffix != ".eb":
                write_atomically(path, text)
        return {path: "removed" if text is None else "wrote" for path, text in plan.items()}

    def export(self, amended: Collection[str] = ()) -> list[Path]:
        """Write the recipes with their patches beside them, and remove nothing.

        A file with one of the `amended` texts may be replaced, since its recipe has all of it.
        """
        patches = {
            path.with_name(patch.name): patch.stored
            for path, recipe in self._recipes.items()
            for patch, _ in recipe.patches
        }
        edited = [path for path in self._recipes if path.exists() and not self._is_ours(path)]
        edited = [path for path in edited if self._present[path] not in amended]
        # A patch is as we wrote it if one of our recipes has its checksum.
        ours = "".join(text for path, text in self._present.items() if self._is_ours(path))
        for path, content in patches.items():
            known = ours + hashlib.sha256(content).hexdigest()
            edited += [path] if path.exists() and sha256(path) not in known else []
        refuse_to_replace(edited)
        self._write_recipes()
        for path, content in patches.items():
            write_atomically(path, content)
        return [*self._recipes, *patches]

    def _write_recipes(self) -> None:
        for path, recipe in self._recipes.items():
            write_atomically(path, seal.sealed(path, recipe.text))


def refuse_to_replace(paths: Sequence[Path]) -> None:
    if paths:
        causes = [f"{path} was not written by fp8build as it is now." for path in paths]
        advice = "Nothing was changed. Move your version away, or delete it if it has no edits."
        raise BadInput("\n".join([*causes, advice]))


def _unsealed_forms(recipe: Recipe) -> list[str]:
    """Return its text, and what the release without seals wrote, which lacked these parts."""
    text = re.sub(r"(?s)\n# Checks the installed.*?\n'''\n", "", recipe.text)
    text = re.sub(r"(?s)    'python - %\(installdir.*?local_check \+ 'END',\n", "", text)
    text = re.sub(r'(?s)\nusage = """.*?"""\n|# eb.s option --cuda.*?\n', "", text)
    return [recipe.text, text.replace("\nsanity_check_commands = [\n]\n", "")]


def _is_package(path: Path) -> bool:
    return path.suffix == ".eb" and "-PyTorch-" in path.stem


def _uses(path: Path, text: str, filename: str) -> bool:
    version = _VERSION.search(text)
    is_tar = version is not None and filename == f"{path.parent.name}-{version[1]}.tar"
    return is_tar or filename in text


def _provides(path: Path, name: str, version: str, suffix: str) -> bool:
    """Return whether the easyconfig provides this dependency, which names no toolchain."""
    module = Module.of_easyconfig(path.name)
    found = module and (module.name, module.version, module.suffix)
    return path.stem == f"{name}-{version}{suffix}" or found == (name, version, suffix)

"""The patches that an easyconfig lists. EasyBuild's own parser reads it, in another process."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Optional

from pydantic import BaseModel

from fp8build.patches.catalog import CatalogPatch, covering
from fp8build.sources.diff import decode
from fp8build.util.errors import BadInput
from fp8build.util.files import read_bytes
from fp8build.util.process import capture, stderr_tail
from fp8build.util.records import read_json

MAX_BYTES = 4 * 2**20  # of an easyconfig, and of a checksums.json


class PatchItem(BaseModel):
    """One item of `patches` or `postinstallpatches`."""

    name: str
    level: Optional[int] = None
    sourcepath: str = ""
    copy_to: Optional[str] = None
    opts: str = ""
    after_install: bool = False


class Easyconfig(BaseModel):
    path: Path
    name: str
    version: str
    from_wheels: bool
    sources: list[str]
    patches: list[PatchItem]
    checksums: dict[str, list[str]]  # the acceptable ones for each file
    checksum_count: int  # of the items in its own list
    excluded_tests: list[str]  # on every processor

    def lacking(self, catalog: Iterable[CatalogPatch]) -> list[CatalogPatch]:
        """Return the patches in range that could apply, and that it lists under no name."""
        listed = {os.path.basename(item.name) for item in self.patches}
        return [
            patch
            for patch in covering(catalog, self.version)
            if patch.is_python or not self.from_wheels
            if listed.isdisjoint([patch.name, *patch.table.same_as])
        ]

    def patch_problems(self, catalog: Sequence[CatalogPatch]) -> Iterator[str]:
        """Describe each patch in range that it lacks, or lists with another checksum."""
        if self.name != "PyTorch" or not self.version[:1].isdigit():
            return
        listed, lacking = {os.path.basename(i.name) for i in self.patches}, self.lacking(catalog)
        for patch in covering(catalog, self.version):
            sums = self.checksums.get(patch.name, [patch.patch.sha256])
            if patch in lacking:
                yield f"lacks {patch.name}: {patch.table.fixes}"
            elif patch.name in listed and patch.patch.sha256 not in sums:
                yield f"has another checksum for {patch.name}"


def read_easyconfig_text(path: Path) -> str:
    """Return the file's text, or "" if it does not exist."""
    return decode(read_bytes(path, MAX_BYTES)) if path.is_file() else ""


def read_checksums(path: Path) -> dict[str, Any]:
    """Return the entries of a checksums.json, or none if it does not exist."""
    try:
        return dict(read_json(path)) if read_easyconfig_text(path) else {}
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path}: {error}.\nCorrect the file, or delete it.") from None


def find_easyconfig(path: Path, robot: Sequence[Path]) -> Easyconfig:
    """Read an easyconfig. A bare file name is looked up on the robot path, as eb does."""
    on_robot_path = (file for top in robot for file in sorted(top.glob("*/*/*.eb")))
    found = (file for file in on_robot_path if file.name == str(path))
    file = path if path.is_file() else next(found, None)
    if file is None:
        raise BadInput(f"{path} is not a file, nor on the robot path.\nName an easyconfig.")
    return read_easyconfigs([file])[0]


def read_easyconfigs(paths: Sequence[Path]) -> list[Easyconfig]:
    if not paths:
        return []
    for path in paths:
        read_easyconfig_text(path)  # to check their limits
        read_checksums(path.with_name("checksums.json"))
    result = capture([sys.executable, "-m", __name__, *(path.absolute() for path in paths)])
    try:
        documents = json.loads(result.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise BadInput(f"EasyBuild cannot read {paths[0]}:\n{stderr_tail(result)}") from None
    for path, document in zip(paths, documents):
        if isinstance(document, str):
            raise BadInput(f"{path}: EasyBuild cannot read it: {document}\nCorrect the file.")
    return [Easyconfig(path=path, **document) for path, document in zip(paths, documents)]


def _describe(path: str) -> dict[str, Any]:
    from easybuild.framework.easyconfig.easyconfig import resolve_template
    from easybuild.framework.easyconfig.parser import EasyConfigParser
    from easybuild.tools.filetools import create_patch_info

    config = EasyConfigParser(path).get_config_dict()
    name, version = config["name"], str(config["version"])
    values = {"name": name, "namelower": name.lower(), "version": version}
    values.update(zip(("version_major", "version_minor"), version.split(".")))
    values["version_major_minor"] = ".".join(version.split(".")[:2])
    values["versionsuffix"] = config.get("versionsuffix", "")

    def resolved(key: str) -> list[Any]:
        return list(resolve_template(config.get(key, []), values, expect_resolved=False))

    sources = [item["filename"] if isinstance(item, dict) else item for item in resolved("sources")]
    patches = [
        PatchItem(copy_to=info.pop("copy", None), after_install=key != "patches", **info)
        for key in ("patches", "postinstallpatches")
        for info in map(create_patch_info, resolved(key))
    ]
    checksums = read_checksums(Path(path).with_name("checksums.json"))
    for file, given in zip([*sources, *(item.name for item in patches)], resolved("checksums")):
        if isinstance(given, dict):  # eb refuses a table that lacks the file
            given = given.get(file, "0" * 64)
        checksums[file] = given or checksums.get(file)
    is_conda = any(".conda" in source for source in sources)
    return {
        "name": name,
        "version": version,
        "from_wheels": is_conda or all(".whl" in source for source in sources),
        "sources": sources,
        "checksum_count": len(config.get("checksums", [])),
        "excluded_tests": config.get("excluded_tests", {}).get("", []),
        "patches": [item.model_dump() for item in patches],
        "checksums": {file: sums for file, given in checksums.items() if (sums := _sums(given))},
    }


def _sums(given: object) -> list[str]:
    if isinstance(given, (list, tuple)):
        return [checksum for item in given for checksum in _sums(item)]
    return [given] if isinstance(given, str) and len(given) in (32, 64) else []


def _main() -> None:
    from easybuild.base import fancylogger

    fancylogger.logToScreen(False)
    fancylogger.logToDevLog(False)
    documents: list[object] = []
    for path in sys.argv[1:]:
        try:
            documents.append(_describe(path))
        except KeyError as error:
            documents.append(f"it has no {error}")
        except Exception as error:  # an easyconfig is a program, and may raise anything
            documents.append(str(getattr(error, "msg", error)))
    print("\n" + json.dumps(documents))


if __name__ == "__main__":
    _main()

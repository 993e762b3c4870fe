"""Reads a project's name, version and description from its files. None of its code is run."""

from __future__ import annotations

import ast
import configparser
import email
import re
from pathlib import Path

import tomli

from fp8build.sources.package import SourceError
from fp8build.sources.tree import File, SourceTree
from fp8build.util.errors import BadInput


def project_name(folder: Path) -> tuple[str, str | None]:
    """Return the project's name, by default its folder's, and its version if that is stated."""
    paths = (folder / name for name in ("pyproject.toml", "setup.cfg", "setup.py", "PKG-INFO"))
    files = {path.name: File(path.read_bytes(), False) for path in paths if path.is_file()}
    try:
        metadata = read_metadata(files)
    except SourceError as error:
        raise BadInput(f"{folder}: {error}") from None
    name = re.sub(r"[^\w.-]+", "-", metadata.get("name") or folder.name, flags=re.ASCII)
    version = metadata.get("version", "")
    return name.strip("-_.")[:40] or "package", version if version[:1].isdigit() else None


def import_name(project: str, files: SourceTree) -> str | None:
    """Return the Python package in the source that has the project's name, if there is one."""
    name = re.sub(r"\W", "_", project)
    for path in files:
        if match := re.fullmatch(rf"(?:src/)?({name})(/__init__)?\.py", path, re.IGNORECASE):
            return match[1]
    return None


def read_metadata(files: SourceTree) -> dict[str, str]:
    def text(path: str) -> str:
        return files[path].content.decode("utf-8-sig", errors="replace") if path in files else ""

    config = configparser.ConfigParser(interpolation=None)
    try:
        config.read_string(text("setup.cfg"), source="setup.cfg")
        project = tomli.loads(text("pyproject.toml")).get("project", {})
        urls = {key.lower(): url for key, url in project.get("urls", {}).items()}
    except (configparser.Error, tomli.TOMLDecodeError, AttributeError) as error:
        message = f"its setup.cfg or pyproject.toml cannot be read: {error}\nCorrect that file."
        raise SourceError(message, "source") from None
    cfg = dict(config["metadata"]) if "metadata" in config else {}
    info = email.message_from_string(text("PKG-INFO"))
    found = {
        "name": [project.get("name"), info["Name"], cfg.get("name")],
        "version": [project.get("version"), info["Version"], cfg.get("version")],
        "description": [project.get("description"), info["Summary"], cfg.get("description")],
        "homepage": [urls.get("homepage"), info["Home-page"], cfg.get("url")],
    }
    for key in ("name", "version"):
        found[key].append(_stated_in_setup(text("setup.py"), key))
    return {key: str(next(filter(None, values))) for key, values in found.items() if any(values)}


def _stated_in_setup(source: str, key: str) -> str | None:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None  # the build will report it
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("setup")]
    values = [word.value for call in calls for word in call.keywords if word.arg == key]
    return next((str(value.value) for value in values if isinstance(value, ast.Constant)), None)

"""Reads matrix.toml, and words each mistake as file, key, cause and way out."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Union

import tomli
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fp8build.errors import BadInput
from fp8build.matrix.schema import FORMAT, TABLES, MatrixFile

Key = Sequence[Union[str, int]]

_KINDS = {
    "string_type": "a string in quotes",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
    "int_type": "a whole number",
    "float_type": "a number",
}


def mistake(path: Path, key: Key, message: str) -> BadInput:
    names = ".".join(part for part in key if isinstance(part, str) and part != "[key]")
    entry = "".join(f" (entry {part + 1})" for part in key if isinstance(part, int))
    return BadInput(f"{path}: {names}{entry}: {message}")


def parse(path: Path) -> MatrixFile:
    document = _read(path)
    found = document.get("format")
    if isinstance(found, int) and found != FORMAT:
        way_out = "Upgrade fp8build." if found > FORMAT else f"Write format = {FORMAT}."
        raise mistake(path, ["format"], f"this fp8build reads {FORMAT}, not {found}.\n{way_out}")
    try:
        return MatrixFile.model_validate(document)
    except ValidationError as error:
        # A misspelt key comes first, since it explains a missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] == "missing")
        messages = (str(mistake(path, detail["loc"], _explain(detail))) for detail in details)
        raise BadInput("\n".join(messages)) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\nName a matrix with --matrix FILE.") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomli.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8.\nSave the file as UTF-8.") from None
    except tomli.TOMLDecodeError as error:
        raise BadInput(
            f"{path}: not valid TOML: {error}.\n"
            'Correct that line. Text needs straight quotes, as in version = "2.7.1".'
        ) from None


def _table_and_key(location: Key) -> tuple[str, str]:
    """The innermost table of the schema on the way to `location`, and the key in it."""
    parts = [part for part in location if isinstance(part, str) and part != "[key]"]
    if parts[0] == "nodes":
        return ("nodes", parts[2]) if len(parts) > 2 else ("", "nodes")
    if parts[:2] == ["package", "libraries"] and len(parts) > 2:
        return "libraries", parts[2]
    return (parts[0], parts[1]) if len(parts) > 1 else ("", parts[0])


def _explain(detail: ErrorDetails) -> str:
    table, key = _table_and_key(detail["loc"])
    fields = {field.alias or name: field for name, field in TABLES[table].model_fields.items()}
    kind, value = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        close = difflib.get_close_matches(key.lower(), fields, n=1, cutoff=0.7)
        way_out = f"Did you mean {close[0]}?" if close else "Remove it."
        return f"fp8build has no such key.\n{way_out} The keys here are {', '.join(fields)}."
    if kind == "missing":
        cause = "this key is missing."
    elif kind == "too_short":
        cause = "it is empty."
    elif kind == "value_error":
        cause = str(detail["ctx"]["error"])
    elif kind in _KINDS:
        shown = "a table" if isinstance(value, dict) else repr(value)
        cause = f"it must be {_KINDS[kind]}, not {'a list' if isinstance(value, list) else shown}."
    else:
        cause = f"{detail['msg'].replace('Input should', 'it must')}, not {value!r}."
    return cause if "\n" in cause else f"{cause}\n{fields[key].description}"

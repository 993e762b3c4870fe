"""Reads matrix.toml and its like, and words each mistake as file, key, cause and way out."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, Union

import tomli
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fp8build.matrix.schema import FORMAT, TABLES, MatrixFile, Number
from fp8build.util.errors import BadInput

Key = Sequence[Union[str, int]]
Model = TypeVar("Model", bound=BaseModel)
Tables = Mapping[str, type[BaseModel]]

MOST_BYTES = 2**20
_MOST_MISTAKES = 20
_KINDS = {
    "string_type": "a string in quotes",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
}


def mistake(path: Path, key: Key, message: str) -> BadInput:
    names = ".".join(part for part in key if isinstance(part, str) and part != "[key]")
    entry = "".join(f" (entry {part + 1})" for part in key if isinstance(part, int))
    return BadInput(f"{path}: {names}{entry}: {message}")


def parse(path: Path) -> MatrixFile:
    return parse_as(MatrixFile, TABLES, path, FORMAT)


def parse_as(model: type[Model], tables: Tables, path: Path, format: int) -> Model:
    """`tables` has the model of each table by its name, and the file's own under ""."""
    document = _read(path)
    found = document.get("format")
    if isinstance(found, int) and found != format:
        way_out = "Upgrade fp8build." if found > format else f"Write format = {format}."
        raise mistake(path, ["format"], f"this fp8build reads {format}, not {found}.\n{way_out}")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A misspelt key comes first, since it explains a missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] == "missing")
        shown, more = details[:_MOST_MISTAKES], len(details) - _MOST_MISTAKES
        messages = [str(mistake(path, one["loc"], _explain(one, tables))) for one in shown]
        messages += [f"There are {more} more mistakes."] if more > 0 else []
        raise BadInput("\n".join(messages)) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\nName a matrix with --matrix FILE.") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path}: it is larger than 1 MiB.\nName another file, or split this one.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomli.loads(data.decode("utf-16" if utf16 else "utf-8-sig"), parse_float=Number)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8.\nSave the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # also a number or a nesting past all limits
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


def _explain(detail: ErrorDetails, tables: Tables) -> str:
    table, key = _table_and_key(detail["loc"])
    fields = {field.alias or name: field for name, field in tables[table].model_fields.items()}
    kind, value = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        close = difflib.get_close_matches(key.lower()[:60], fields, n=1, cutoff=0.7)
        way_out = f"Did you mean {close[0]}?" if close else "Remove it."
        return f"fp8build has no such key.\n{way_out} The keys here are {', '.join(fields)}."
    if kind == "missing":
        cause = "this key is missing."
    elif kind == "too_short":
        cause = "it is empty."
    elif kind == "too_long":
        return f"there may be at most {detail['ctx']['max_length']}.\nSplit the file."
    elif kind == "value_error":
        cause = str(detail["ctx"]["error"])
    elif kind in _KINDS:
        shown = "a table" if isinstance(value, dict) else repr(value)
        cause = f"it must be {_KINDS[kind]}, not {'a list' if isinstance(value, list) else shown}."
    else:
        cause = f"{detail['msg'].replace('Input should', 'it must')}, not {value!r}."
    return cause if "\n" in cause else f"{cause}\n{fields[key].description}"

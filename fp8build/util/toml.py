"""Reads a TOML file into a schema, and reports each error with its file, key, cause and advice."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import tomli
from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.functional_validators import AfterValidator, BeforeValidator, PlainValidator
from pydantic_core import ErrorDetails

from fp8build.util.errors import BadInput
from fp8build.util.versions import parse_range

Key = Sequence[Union[str, int]]
Model = TypeVar("Model", bound="Table")

MAX_BYTES = 2**20
_MAX_ERRORS = 20
_KINDS = {
    "string_type": "a string in quotes",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
}


class Number(float):
    """A decimal number of TOML that remembers how it was typed, so that 2.10 is not 2.1."""

    text: str

    def __new__(cls, text: str) -> Number:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {what}.")
        return text

    return AfterValidator(check)


def as_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise ValueError(f"{value!r} is not a string.")
    return str(value)


def as_list(value: object) -> object:
    return value if isinstance(value, (list, dict)) else [value]


Text = Annotated[str, matching(r"[^\0]+", "usable: it is empty or holds a NUL")]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
Range = Annotated[SpecifierSet, PlainValidator(lambda value: parse_range(as_text(value)))]


def key(example: str, default: Any = ..., **limits: Any) -> Any:
    return Field(default, description=f"Write, for example: {example}", **limits)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def key_error(path: Path, key: Key, message: str) -> BadInput:
    names = ".".join(part for part in key if isinstance(part, str) and part != "[key]")
    entry = "".join(f" (entry {part + 1})" for part in key if isinstance(part, int))
    return BadInput(f"{path}: {names}{entry}: {message}")


def read_toml(model: type[Model], path: Path, format: int = 1) -> Model:
    document = _read(path)
    found = document.get("format")
    if isinstance(found, int) and found != format:
        advice = "Upgrade fp8build." if found > format else f"Write format = {format}."
        raise key_error(path, ["format"], f"this fp8build reads {format}, not {found}.\n{advice}")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        # A misspelt key comes first, since it explains a missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] == "missing")
        first, more = details[:_MAX_ERRORS], len(details) - _MAX_ERRORS
        places = (_as_typed(item["loc"], document) for item in first)
        messages = [str(key_error(path, at, _explain(i, model))) for at, i in zip(places, first)]
        messages += [f"There are {more} more mistakes."] if more > 0 else []
        raise BadInput("\n".join(messages)) from None


def _as_typed(key: Key, document: dict[str, Any]) -> Key:
    """Return the key without the index of a single table that stands for a list of them."""
    is_single = isinstance(document.get(str(key[0])), dict) and list(key[1:2]) == [0]
    return [key[0], *key[2:]] if is_single else key


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\nName a matrix with --matrix FILE.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: it is larger than 1 MiB.\nName another file, or split this one.")
    try:
        return tomli.loads(data.decode(json.detect_encoding(data)), parse_float=Number)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8.\nSave the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # also a number or a nesting past all limits
        advice = 'Correct that line. Text needs straight quotes, as in version = "2.7.1".'
        raise BadInput(f"{path}: not valid TOML: {error}.\n{advice}") from None


def _table_in(annotation: Any) -> type[Table] | None:
    """Return the table that a field holds: directly, or as the items of a list or dict."""
    inner = (get_args(annotation) or [annotation])[-1]
    return inner if inner in Table.__subclasses__() else None


def _explain(detail: ErrorDetails, model: type[Table]) -> str:
    table: type[Table] | None = model
    is_name = False  # of a table in a dict, as in [nodes.NAME]
    for part in detail["loc"]:
        if table and not is_name and isinstance(part, str) and part != "[key]":
            key, fields = part, {f.alias or name: f for name, f in table.model_fields.items()}
            annotation = fields[key].annotation if key in fields else None
            table, is_name = _table_in(annotation), get_origin(annotation) is dict
        else:
            is_name = False
    kind, value = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        close = difflib.get_close_matches(key.lower()[:60], fields, n=1, cutoff=0.7)
        advice = f"Did you mean {close[0]}?" if close else "Remove it."
        return f"fp8build has no such key.\n{advice} The keys here are {', '.join(fields)}."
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

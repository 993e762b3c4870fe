"""Versioned JSON files that a later process, or a later release, reads back.

Each has the key "format". It is 1 unless its model sets FORMAT, as it must when a key changes.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fp8build.util.errors import BadInput
from fp8build.util.files import write_atomically

Model = TypeVar("Model", bound=BaseModel)
MAX_BYTES, MAX_DEPTH = 2**30, 32


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raise BadInput if it is past a limit, and ValueError if it is not JSON."""
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path}: it is larger than the limit of 1 GiB.")
    with contextlib.suppress(RecursionError):
        document = json.loads(path.read_bytes())
        level: list[Any] = [[document]]
        for _ in range(MAX_DEPTH + 1):
            members = (each.values() if type(each) is dict else each for each in level)
            level = [value for values in members for value in values if type(value) in (dict, list)]
        if not level:
            return document
    raise BadInput(f"{path}: it is nested deeper than the limit of {MAX_DEPTH} levels.")


def _format_of(model: type[BaseModel]) -> int:
    return getattr(model, "FORMAT", 1)


def read_record(path: Path, model: type[Model]) -> Model | None:
    """Read a record, or return None if there is no such file. Raise if it does not parse."""
    try:
        document = read_json(path)
        found = document.pop("format", 1) if isinstance(document, dict) else 1
        if found != (known := _format_of(model)):
            raise BadInput(f"{path}: format: {found!r} is not {known}.\nUpgrade fp8build.")
        return model.model_validate(document)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise BadInput(f"{path}: {describe(error)}.\nRestore the file, or delete it.") from None


def write_record(path: Path, record: BaseModel) -> None:
    # pydantic's own JSON refuses the surrogates that hold a test's undecodable output.
    document = {"format": _format_of(type(record)), **record.model_dump(by_alias=True)}
    write_atomically(path, json.dumps(document, default=str))


def describe(error: ValueError) -> str:
    """Return the first error in a JSON document, with its key."""
    if not isinstance(error, ValidationError):
        return f"not JSON: {error}"
    detail = error.errors()[0]
    return f"{'.'.join(map(str, detail['loc'])) or 'the whole file'}: {detail['msg']}"


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def fingerprint(data: Any) -> str:
    """Return a checksum of plain data, which no renamed class or reordered key changes."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()

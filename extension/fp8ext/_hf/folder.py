"""Finds the tensors of a Hugging Face folder, and reads its config.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from fp8ext._hf import safetensors
from fp8ext._hf.safetensors import TensorInfo
from fp8ext._quant.granularity import Block

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def tensor_infos(folder: Path) -> dict[str, TensorInfo]:
    """Return the tensors of the files that transformers would load."""
    named = _config(folder).get("transformers_weights")
    if named is not None:
        path = _file_in(folder, named, folder / CONFIG)
    elif not (path := folder / WEIGHTS).is_file() and not (path := folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Name the folder of a downloaded model."
        )
    if not path.name.endswith(".index.json"):
        return safetensors.read_header(path)
    listed = _read_json(path).get("weight_map")
    if not isinstance(listed, dict):
        raise ValueError(f"{path} has no weight_map")
    found: dict[str, TensorInfo] = {}
    for file in sorted(set(map(str, listed.values()))):
        for name, info in safetensors.read_header(_file_in(folder, file, path)).items():
            if (first := found.setdefault(name, info)) is not info:
                raise ValueError(f"{name} is in both {first.path} and {info.path}")
    return found


def configured_block(folder: Path) -> Block | None:
    """Return the block shape in config.json, by transformers' fp8 method or compressed-tensors."""
    path = folder / CONFIG

    def table(parent: dict[str, Any], key: str) -> dict[str, Any]:
        found = {} if parent.get(key) is None else parent[key]
        if not isinstance(found, dict):
            raise ValueError(f"{path}: {key} must be a JSON object, not {found!r:.80}")
        return found

    settings = table(_config(folder), "quantization_config")
    groups = table(settings, "config_groups")
    stated = [
        table(table(groups, name), "weights").get("block_structure")
        for name, group in groups.items()
        if not isinstance(group, list)  # the layers of a preset scheme
    ]
    for block in filter(None, [settings.get("weight_block_size"), *stated]):
        if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True] * 2:
            raise ValueError(f"{path}: the block size must be two positive numbers, not {block!r}")
        return block[0], block[1]
    return None


def _file_in(folder: Path, name: object, source: Path) -> Path:
    if not isinstance(name, str) or Path(name).name != name or not (folder / name).is_file():
        raise FileNotFoundError(f"{source} lists {name}, which is not in that folder")
    return folder / name


def _config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} holds no JSON object")
    return document

"""Writes a model with FP8 weights as a folder that transformers reads."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8ext._hf import safetensors
from fp8ext._hf.load import INDEX, WEIGHTS, slots_of
from fp8ext._linear.weight_only import SCALE_KEY, Codes, StoredLayer, grid_of
from fp8ext._model import conversion
from fp8ext._quant.granularity import TENSOR, Block

_Tensors = dict[str, tuple[torch.Tensor, bool]]
_SMALL_BLOCK = 16  # codes, whose scale takes a quarter as many bytes as they do


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 4 * 10**9
) -> None:
    """Writes the weights and config.json into `folder`, which must hold no model yet.

    The codes and scales are those that the model has after `convert(weights="fp8")`.
    """
    folder, model = Path(folder).expanduser(), _unwrapped(conversion.checked_model(model))
    slots = [[one._replace(name=_plain(one.name)) for one in tied] for tied in slots_of(model)]
    stored = [one for one in model.modules() if isinstance(one, StoredLayer)]
    if not stored:
        raise ValueError('the model has no FP8 weights. Call convert(model, weights="fp8") first.')
    for name, tensor in ((one[0].name, one[0].tensor) for one in slots):
        if ".base_layer." in f".{name}":
            raise ValueError(f"{name} is under an adapter. Revert, merge and convert again first.")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values")
    if taken := [*folder.glob("*.safetensors"), *folder.glob(INDEX), *folder.glob("config.json")]:
        raise FileExistsError(f"{taken[0]} is there already. Choose a folder without a model.")

    block = _common_block([one._codes() for one in stored])
    if block != TENSOR and math.prod(block) < _SMALL_BLOCK:
        warnings.warn(
            f"only blocks of {block[0]} x {block[1]} divide all the layers, so the scales make the "
            "files larger. Leave the odd layers out with convert's filter.",
            stacklevel=2,
        )
    shards: list[_Tensors] = [{}]
    for slot in (one[0] for one in slots):
        own: _Tensors = {slot.name: (slot.tensor, False)}
        if slot.key == "weight" and isinstance(slot.module, StoredLayer):
            scales = _regridded(slot.module._codes(), block)
            own = {slot.name: (slot.tensor, True), slot.name[:-6] + SCALE_KEY: (scales, False)}
        if shards[-1] and _bytes(shards[-1]) + _bytes(own) > max_shard_bytes:
            shards.append({})
        shards[-1].update(own)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    documents = _configuration(model, stored, block)
    if len(shards) > 1:
        documents[INDEX] = {
            "metadata": {"total_size": sum(map(_bytes, shards))},
            "weight_map": {key: name for name, shard in zip(names, shards) for key in shard},
        }

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure leaves nothing
        for name, shard in zip(names if len(shards) > 1 else [WEIGHTS], shards):
            safetensors.write(Path(scratch, name), shard)
        for name, document in documents.items():
            Path(scratch, name).write_text(json.dumps(document, indent=2) + "\n")
        for path in Path(scratch).iterdir():
            shutil.move(path, folder / path.name)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _bytes(tensors: _Tensors) -> int:
    return sum(one.numel() * one.element_size() for one, _ in tensors.values())


def _common_block(weights: Sequence[Codes]) -> Block:
    """The format has one block for all layers, and transformers misreads a ragged one."""
    if all(one.block == TENSOR for one in weights):
        return TENSOR
    rows, cols = (
        math.gcd(*(n for one in weights for n in (one.codes.shape[axis], one.block[axis])))
        for axis in (0, 1)
    )
    return rows, cols


def _regridded(weight: Codes, block: Block) -> torch.Tensor:
    """Its scales, each repeated for the smaller blocks within its own."""
    scales = weight.scale_inv
    if block == TENSOR:
        return scales
    scales = scales.reshape(grid_of(weight.codes.shape, weight.block) or (1, 1))
    for axis, size in enumerate(weight.codes.shape):
        starts = torch.arange(0, size, block[axis], device=scales.device)
        owners = torch.div(starts, weight.block[axis] or size, rounding_mode="floor")
        scales = scales.index_select(axis, owners)
    return scales


def _configuration(model: nn.Module, stored: Sequence[nn.Module], block: Block) -> dict[str, Any]:
    documents: dict[str, Any] = {"config.json": {}}
    for name in ("config", "generation_config"):
        if hasattr(own := getattr(model, name, None), "to_json_string"):
            documents[f"{name}.json"] = json.loads(own.to_json_string())  # type: ignore[union-attr]
    wide = [  # besides linear layers, transformers converts fused experts
        _plain(name)
        for name, one in model.named_modules(remove_duplicate=False)
        if not isinstance(one, (StoredLayer, nn.Embedding))
        if any(own.dim() > 1 for own in one.parameters(recurse=False)) and name
    ]
    settings: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": None if block == TENSOR else list(block),
        "modules_to_not_convert": wide,
    }
    if not all(isinstance(one, nn.Linear) for one in stored):
        settings["dequantize"] = True  # transformers has no FP8 Conv1D
    config = documents["config.json"]
    config.update(architectures=[type(model).__name__], quantization_config=settings)
    if kind := next((one.dtype for one in model.parameters() if one.is_floating_point()), None):
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(kind).split(".")[1]
    return documents

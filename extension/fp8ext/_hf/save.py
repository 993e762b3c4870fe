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

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._hf import safetensors
from fp8ext._hf.folder import INDEX, WEIGHTS
from fp8ext._hf.load import tensor_slots
from fp8ext._linear.weight_only import SCALE_KEY, Fp8Weight, WeightOnlyLayer, check_scales, grid_of
from fp8ext._model import conversion
from fp8ext._quant.granularity import TENSOR, Block

_Tensors = dict[str, tuple[torch.Tensor, bool]]
_SMALL_BLOCK = 16  # FP8 values, whose scale takes a quarter as many bytes as they do


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_bytes: int = 4 * 10**9
) -> None:
    """Write the weights and config.json into `folder`, which must hold no model yet.

    The FP8 data and scales are those that the model has after `convert(weights="fp8")`.
    """
    folder, model = Path(folder).expanduser(), _unwrapped(conversion.checked_model(model))
    slots = [slot._replace(name=_uncompiled(slot.name)) for slot, *_ in tensor_slots(model)]
    stored = WeightOnlyLayer.all_in(model)
    if not stored:
        raise ValueError('the model has no FP8 weights. Call convert(model, weights="fp8") first.')
    for name, tensor in ((slot.name, slot.tensor) for slot in slots):
        if ".base_layer." in f".{name}":
            raise ValueError(f"{name} is under an adapter. Revert, merge and convert again first.")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values")
        if is_sharded(tensor):
            raise ValueError(
                f"{name} is sharded among ranks. Save it with torch.distributed.checkpoint, or "
                "export from one process that holds the whole model."
            )
    if taken := [*folder.glob("*.safetensors"), *folder.glob(INDEX), *folder.glob("config.json")]:
        raise FileExistsError(f"{taken[0]} is there already. Choose a folder without a model.")

    block = _common_block([layer._fp8_weight() for layer in stored])
    if block != TENSOR and math.prod(block) < _SMALL_BLOCK:
        warnings.warn(
            f"only blocks of {block[0]} x {block[1]} divide all the layers, so the scales make the "
            "files larger. Leave the odd layers out with convert's filter.",
            stacklevel=2,
        )
    shards: list[_Tensors] = [{}]
    for slot in slots:
        own: _Tensors = {slot.name: (slot.tensor, False)}
        if slot.key == "weight" and isinstance(slot.module, WeightOnlyLayer):
            check_scales(slot.module.weight_scale_inv, slot.name[:-6] + SCALE_KEY)
            scales = _regridded(slot.module._fp8_weight(), block)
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


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _bytes(tensors: _Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor, _ in tensors.values())


def _common_block(weights: Sequence[Fp8Weight]) -> Block:
    """Return a block shape that divides all layers: transformers misreads a ragged one."""
    if all(weight.block == TENSOR for weight in weights):
        return TENSOR
    rows, cols = (
        math.gcd(*(n for weight in weights for n in (weight.data.shape[axis], weight.block[axis])))
        for axis in (0, 1)
    )
    return rows, cols


def _regridded(weight: Fp8Weight, block: Block) -> torch.Tensor:
    """Return the weight's scales, each repeated for the smaller blocks within its own."""
    scales = weight.scale_inv
    if block == TENSOR:
        return scales
    scales = scales.reshape(grid_of(weight.data.shape, weight.block) or (1, 1))
    for axis, size in enumerate(weight.data.shape):
        starts = torch.arange(0, size, block[axis], device=scales.device)
        owners = torch.div(starts, weight.block[axis] or size, rounding_mode="floor")
        scales = scales.index_select(axis, owners)
    return scales


def _configuration(model: nn.Module, stored: Sequence[nn.Module], block: Block) -> dict[str, Any]:
    documents: dict[str, Any] = {"config.json": {}}
    for name in ("config", "generation_config"):
        if hasattr(own := getattr(model, name, None), "to_json_string"):
            documents[f"{name}.json"] = json.loads(own.to_json_string())  # type: ignore[union-attr]
    unconverted = [  # besides linear layers, transformers converts fused experts
        _uncompiled(name)
        for name, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, (WeightOnlyLayer, nn.Embedding))
        if any(own.dim() > 1 for own in module.parameters(recurse=False)) and name
    ]
    settings: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": None if block == TENSOR else list(block),
        "modules_to_not_convert": unconverted,
    }
    if not all(isinstance(layer, nn.Linear) for layer in stored):
        settings["dequantize"] = True  # transformers has no FP8 Conv1D
    config = documents["config.json"]
    config.pop("transformers_weights", None)  # a file of the folder that the model came from
    config.update(architectures=[type(model).__name__], quantization_config=settings)
    if kind := next((p.dtype for p in model.parameters() if p.is_floating_point()), None):
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(kind).split(".")[1]
    return documents

"""Writes a model with FP8 weights as a folder that transformers and servers read."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._hf import safetensors
from fp8ext._hf.export import Export, Tensors
from fp8ext._hf.folder import CONFIG, INDEX, WEIGHTS
from fp8ext._hf.formats import FORMATS
from fp8ext._hf.slots import Slot, never_saved, tensor_slots
from fp8ext._hf.sources import first_few
from fp8ext._model import conversion


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str = "fp8",
    max_shard_bytes: int = 4 * 10**9,
) -> None:
    """Write the weights and config.json into `folder`, which must hold no model yet.

    The FP8 data and scales are those that the model has after `convert(weights="fp8")`, and the
    tensors have the names that transformers would write.

    Args:
        format: "fp8", for that method of transformers and vLLM, or "compressed-tensors".
    """
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be 'fp8' or 'compressed-tensors', not {format!r}")
    folder, model = Path(folder).expanduser(), _unwrapped(conversion.checked_model(model))
    copies = getattr(model, "all_tied_weights_keys", None) or ()  # which transformers leaves out
    slots = [min(own, key=lambda slot: slot.name in copies) for own in tensor_slots(model)]
    slots = [slot for slot in slots if slot.name not in never_saved(model)]
    _check(slots, folder)
    export = Export(model, slots)
    form = FORMATS[format](export.contents())
    if export.dequantized:
        warnings.warn(
            f"{first_few(export.dequantized)} are written as values, not as FP8: transformers "
            "reads scales only beside a matrix that is a layer's whole weight in its files",
            stacklevel=2,
        )
    for caveat in form.caveats:
        warnings.warn(caveat, stacklevel=2)
    documents = _configuration(model, form.settings)

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure leaves nothing
        _write(Path(scratch), _shards(export.tensors(form), max_shard_bytes), export.version)
        for name, document in documents.items():
            _write_json(Path(scratch, name), document)
        for path in Path(scratch).iterdir():
            shutil.move(path, folder / path.name)


def _check(slots: Sequence[Slot], folder: Path) -> None:
    if not any(slot.is_fp8 for slot in slots):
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
    if taken := [*folder.glob("*.safetensors"), *folder.glob(INDEX), *folder.glob(CONFIG)]:
        raise FileExistsError(f"{taken[0]} is there already. Choose a folder without a model.")


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor, _ in tensors.values())


def _shards(groups: Iterable[Tensors], most_bytes: int) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for group in groups:
        if shard and size + _bytes(group) > most_bytes:
            yield shard
            shard, size = {}, 0
        shard.update(group)
        size += _bytes(group)
    yield shard


def _write(folder: Path, shards: Iterable[Tensors], version: str) -> None:
    """Write one shard at a time, and name the files when their count is known."""
    keys, size = [], 0
    for number, shard in enumerate(shards):
        safetensors.write(folder / str(number), shard, version)
        keys.append(list(shard))
        size += _bytes(shard)
    names = [f"model-{n + 1:05}-of-{len(keys):05}.safetensors" for n in range(len(keys))]
    for number, name in enumerate(names if len(names) > 1 else [WEIGHTS]):
        (folder / str(number)).rename(folder / name)
    if len(names) > 1:
        files = {key: name for name, own in zip(names, keys) for key in own}
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def _configuration(model: nn.Module, settings: dict[str, Any]) -> dict[str, Any]:
    documents: dict[str, Any] = {"config.json": {}}
    for name in ("config", "generation_config"):
        if hasattr(own := getattr(model, name, None), "to_json_string"):
            documents[f"{name}.json"] = json.loads(own.to_json_string())  # type: ignore[union-attr]
    config = documents["config.json"]
    config.pop("transformers_weights", None)  # a file of the folder that the model came from
    config.update(architectures=[type(model).__name__], quantization_config=settings)
    if kind := next((p.dtype for p in model.parameters() if p.is_floating_point()), None):
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(kind).split(".")[1]
    return documents

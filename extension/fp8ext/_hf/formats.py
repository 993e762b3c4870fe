"""The forms of an export: the names and block shape of its scales, and its quantization_config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8ext._experts import interface
from fp8ext._hf import grids
from fp8ext._linear.weight_only import Fp8Weight
from fp8ext._model import selection
from fp8ext._model.selection import LayerSite
from fp8ext._quant.granularity import TENSOR, Block
from fp8ext._quant.recipe import BLOCK

_SMALL_BLOCK = 16  # FP8 values, whose scale takes a quarter as many bytes as they do
_SMALL_SIDE = 16  # of a block that is worth repeating a tensor's one scale for


class Contents(NamedTuple):
    """What an export holds."""

    model: nn.Module
    weights: Sequence[Fp8Weight]
    modules: dict[str, Any]  # that those come from, by their names in the model
    left_alone: list[str]  # modules with other matrices, by their names there and in the files
    is_rearranged: bool  # transformers splits, joins or permutes an FP8 linear layer as it loads


class Format(NamedTuple):
    block: Block
    suffix: str  # of the scales' names, after the weight's
    settings: dict[str, Any]
    caveats: Sequence[str]

    def scales(self, weight: Fp8Weight) -> Tensor:
        scales = grids.regridded(weight, self.block)
        return scales if self.settings["quant_method"] == "fp8" or scales.dim() else scales[None]


def fp8(contents: Contents) -> Format:
    """Return the form for the fp8 method of transformers and vLLM.

    For one scale a tensor they read different names, and for blocks the same. So that scale is
    repeated for blocks. They divide every layer, because transformers misreads a ragged one.
    """
    own = grids.common_block(contents.weights)
    sizes = (math.gcd(*sides) for sides in zip(*(w.data.shape for w in contents.weights)))
    widest = 0 if 1 in own else BLOCK  # scales by row are repeated as little as they can be
    rows, cols = (math.gcd(size, side or widest) for size, side in zip(sizes, own))
    block, has_conv1d = (rows, cols), _first_conv1d(contents) is not None
    if own == TENSOR and (has_conv1d or min(block) < _SMALL_SIDE):
        block = TENSOR
    settings: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": None if block == TENSOR else list(block),
        "modules_to_not_convert": contents.left_alone,
    }
    if contents.left_alone:
        settings["ignored_layers"] = contents.left_alone  # vLLM's name for them
    if not _has_fp8_modules_in_transformers(contents, block):
        settings["dequantize"] = True
    caveats = _size_caveats(block)
    if contents.is_rearranged:
        caveats.append(
            "transformers splits or joins some of these layers as it loads, and its fp8 method "
            'may refuse that. Then pass format="compressed-tensors".'
        )
    if block != (BLOCK, BLOCK) and hasattr(contents.model, "config") and not has_conv1d:
        cause = "those do not divide every layer"
        if any(side % BLOCK for side in own):
            cause = "these scales are finer"
        caveats.append(
            f"vLLM's fp8 method expects blocks of {BLOCK} x {BLOCK}, but {cause}. "
            'For vLLM, pass format="compressed-tensors".'
        )
    return Format(block, "_scale_inv", settings, caveats)


def compressed_tensors(contents: Contents) -> Format:
    """Return the form for compressed-tensors, as weights alone: the inputs keep their precision."""
    if name := _first_conv1d(contents):
        raise ValueError(f"{name} is a Conv1D, which compressed-tensors lacks. Leave format out.")
    rows, cols = grids.common_block(contents.weights)
    weights: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    caveats = []
    is_plain = not contents.is_rearranged and all(map(_is_linear, contents.modules.values()))
    if (rows, cols) == TENSOR and is_plain:
        block, weights["strategy"] = TENSOR, "tensor"
    elif not cols:  # transformers moves a row's scale with it, as when it stacks experts
        block, weights["strategy"] = (1, 0), "channel"
    else:
        block, weights["strategy"] = (rows or BLOCK, cols), "block"
        weights["block_structure"], caveats = list(block), _size_caveats(block)
        if not is_plain:
            caveats.append(
                "transformers cannot load block scales of compressed-tensors for experts, or for "
                "layers that it splits or joins. For transformers, leave format out."
            )
    if any(
        selection.is_experts(x) and not interface.is_routed(x) for x in contents.model.modules()
    ):
        caveats.append(
            "transformers cannot load the experts of Llama 4 from compressed-tensors. For "
            "transformers, leave format out."
        )
    settings = {
        "quant_method": "compressed-tensors",
        "format": "naive-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": contents.left_alone,
    }
    return Format(block, "_scale", settings, caveats)


FORMATS = {"fp8": fp8, "compressed-tensors": compressed_tensors}


def _size_caveats(block: Block) -> list[str]:
    if block == TENSOR or math.prod(block) >= _SMALL_BLOCK:
        return []
    return [
        f"only blocks of {block[0]} x {block[1]} fit all the layers, so the scales make the files "
        "larger. Leave the odd layers out with convert's filter."
    ]


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def _first_conv1d(contents: Contents) -> str | None:
    for name, module in contents.modules.items():
        if "weight" in module._parameters and not _is_linear(module):
            return name or "the model"
    return None


def _has_fp8_modules_in_transformers(contents: Contents, block: Block) -> bool:
    """Return whether, on a GPU, it puts a module of its own in the place of each FP8 one.

    If not, it must be told to dequantize, or it would take FP8 data for values.
    """

    def is_replaced(name: str, module: Any) -> bool:
        if selection.is_kept_in_float32(LayerSite(name, module, (contents.model,))):
            return False
        if not selection.is_experts(module):
            return module._fp8_original is nn.Linear and ".experts." not in name
        config = getattr(module, "config", None)  # from which it takes the activation
        return (
            name.endswith(".experts")
            and block != TENSOR
            and not (interface.has_bias(module) or getattr(module, "has_post_expert_norm", False))
            and (hasattr(config, "hidden_act") or hasattr(config, "hidden_activation"))
        )

    return not contents.is_rearranged and all(map(is_replaced, *zip(*contents.modules.items())))

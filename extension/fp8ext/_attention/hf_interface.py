"""FP8 attention as the implementation "fp8ext" of transformers."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from fp8ext._attention.function import attention
from fp8ext._attention.hf_masks import ADVICE, AttentionMask, make_mask
from fp8ext._linear.layer import Fp8Layer
from fp8ext._native import compat

# Models pass their own arguments on to attention. These have no bearing on it. Any other that is
# set is an error, so that an option of a later transformers cannot be dropped.
_UNRELATED = frozenset(
    {
        *("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
        *("output_hidden_states", "output_router_logits", "labels", "shift_labels"),
        *("num_items_in_batch", "max_length_q", "max_length_k", "seq_idx", "deterministic"),
        *("token_type_ids", "mm_token_type_ids", "image_sizes", "interpolate_pos_encoding"),
    }
)
_MEANINGS = {
    "softcap": "a soft cap on the scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "output_attentions": "returning the attention weights",
}


def register() -> None:
    """Register "fp8ext" with transformers, if that is loaded."""
    modeling = sys.modules.get("transformers.modeling_utils")
    masking = sys.modules.get("transformers.masking_utils")
    if hasattr(modeling, "AttentionInterface") and hasattr(masking, "AttentionMaskInterface"):
        modeling.AttentionInterface.register("fp8ext", attention_forward)  # type: ignore[union-attr]
        masking.AttentionMaskInterface.register("fp8ext", make_mask)  # type: ignore[union-attr]


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Return the output as (batch, queries, heads, dim), and no attention weights."""
    for name, option in options.items():
        if option is not None and option is not False and name not in _UNRELATED:
            what = f"{_MEANINGS[name]} ({name})" if name in _MEANINGS else f"the option {name}"
            raise ValueError(f'"fp8ext" attention does not support {what}. {ADVICE}')
    shape = len(query), query.shape[2], key.shape[2]
    mask = attention_mask
    if mask is None:  # as in vision towers. Else the mask decides, as it does in eager attention.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = AttentionMask(shape, bool(causal), sliding_window)
    _check_mask(mask, shape)
    segments: Any = mask.segments
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        segments = _with_boundaries(mask, cu_seq_lens_q, cu_seq_lens_k)
    elif mask.is_cross and segments is not None:
        segments = segments.new_zeros(shape[:2]), segments
    if mask.rotation is not None and compat.is_compiling():  # which wants one shape for all steps
        key, value = (x.index_select(2, mask.rotation.to(x.device)) for x in (key, value))
    elif mask.rotation is not None:
        key, value = key[:, :, : mask.filled], value[:, :, : mask.filled]
        segments = segments[:, -mask.filled :]
    recipes = [child.recipe for child in module.children() if isinstance(child, Fp8Layer)]
    out = attention(
        query,
        key,
        value,
        causal=mask.causal,
        window=mask.window,
        segments=segments,
        dropout=dropout,
        smooth_keys=True,  # a bias in the keys' projection, as in Qwen2, would take E4M3's digits
        recipe=recipes[0] if recipes else None,
        scale=scaling,
    )
    return out.transpose(1, 2).contiguous(), None


def _check_mask(mask: Any, shape: tuple[int, int, int]) -> None:
    if not isinstance(mask, AttentionMask):
        raise ValueError(
            f'"fp8ext" attention does not support a mask of shape {tuple(mask.shape)} that the '
            "caller or the model has built. It takes an attention_mask of (batch, tokens), and "
            f"position_ids for packed sequences. {ADVICE}"
        )
    if not mask.is_supported:
        raise ValueError(
            '"fp8ext" attention takes causal and full masks, with padding, packed sequences, '
            f"chunks and a sliding window. This layer's mask is none of them. {ADVICE}"
        )
    is_plain = mask.is_cross and mask.segments is None
    if not is_plain and (mask.batch, mask.queries, mask.keys) != shape:
        raise ValueError(
            f"the mask was made for {mask.batch} x {mask.queries} queries on {mask.keys} keys, but "
            f"this layer has {shape[0]} x {shape[1]} on {shape[2]}. {ADVICE}"
        )


@compat.outside_compile
def _with_boundaries(mask: AttentionMask, of_queries: Any, of_keys: Any) -> Tensor:
    """Return the mask's segments, cut at the offsets that flash attention's collators give."""
    known = vars(mask).get("boundaries")  # so that only the first layer waits for the GPU
    if known is not None and known[0] is of_queries and known[1] is of_keys:
        cut: Tensor = known[2]
        return cut
    offsets: Any = [None if x is None else x.tolist() for x in (of_queries, of_keys)]
    count = mask.batch * mask.keys
    if offsets[0] != offsets[1] or mask.queries != mask.keys or offsets[0][-1] != count:
        raise ValueError(
            '"fp8ext" attention needs cu_seq_lens_q and cu_seq_lens_k to be equal, and to end at '
            f"the batch's {count} tokens, without a cached prefix"
        )
    tokens, ends = torch.arange(count, device="cpu"), torch.tensor(offsets[0], device="cpu")
    cut = torch.searchsorted(ends, tokens, right=True).view(mask.batch, mask.keys)
    if mask.segments is not None:
        cut = (cut + mask.segments * len(ends)).masked_fill(mask.segments < 0, -1)
    vars(mask)["boundaries"] = of_queries, of_keys, cut
    return cut

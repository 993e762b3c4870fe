"""The names under which pickles find fp8ext's classes and functions, wherever the code lives.

A new pickle names `fp8ext` for what is public, and this module for the rest. So only renaming this
module, or something in its lists, needs a migration like the one here for format 1.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from typing import Any

from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._experts.module import Fp8Experts
from fp8ext._experts.passes import ExpertsPasses
from fp8ext._experts.weight_only import WeightOnlyExperts
from fp8ext._fusion.modules import Activation, Fused, Fusion, GatedMlp, Norm
from fp8ext._linear.converted import new_layer
from fp8ext._linear.layer import Fp8Layer
from fp8ext._linear.passes import LinearPasses
from fp8ext._linear.shared_cast import Consumer
from fp8ext._linear.weight_only import WeightOnlyLayer
from fp8ext._model.guards import allow_forward, refuse_method

_LAYERS = Fp8Layer, WeightOnlyLayer, new_layer, LinearPasses, AmaxReductionGroup
_EXPERTS = Fp8Experts, WeightOnlyExperts, ExpertsPasses
_FUSION = Fused, Fusion, Norm, Activation, GatedMlp, Consumer
_GUARDS = allow_forward, refuse_method


class _Engine(LinearPasses):
    """Turns into a `LinearPasses` as it is unpickled."""

    def __setstate__(self, saved: Any) -> None:
        super().__setstate__((saved["state"], saved["adapter"], saved["merged"], *saved["team"]))
        self.__class__ = LinearPasses  # type: ignore[assignment]


# What pickles of format 1 name, by module: the public objects, and the private ones.
_FORMAT_1: dict[str, tuple[str, dict[str, object]]] = {
    "_attention": ("attention", {}),
    "_cast": ("amax dequantize quantize", {}),
    "_classes": ("", {"_blank": new_layer}),
    "_engine": ("", {"Engine": _Engine}),
    "_guards": (
        "",
        {"_refuse_dora": allow_forward, "_merge": refuse_method, "_save_pretrained": refuse_method},
    ),
    "_linear": ("Linear", {"Fp8Layer": Fp8Layer}),
    "_recipe": ("Recipe", {}),
    "_ring": ("sequence_slice", {}),
    "_stats": ("LayerStats Stats TensorStats", {}),
    "_stored": ("", {"StoredLayer": WeightOnlyLayer}),
    "_team": ("", {"Team": AmaxReductionGroup}),
    "_tensor": ("QuantizedTensor", {}),
}


def register(public: Mapping[str, Any]) -> None:
    """Give everything its name for new pickles, and make the names of format 1 importable."""
    for module, objects in (
        ("fp8ext", public.values()),
        (__name__, (*_LAYERS, *_EXPERTS, *_FUSION, *_GUARDS)),
    ):
        for obj in objects:
            obj.__module__ = module
    for old, (names, private) in _FORMAT_1.items():
        found = sys.modules.setdefault(f"fp8ext.{old}", types.ModuleType(f"fp8ext.{old}"))
        vars(found).update({name: public[name] for name in names.split()}, **private)

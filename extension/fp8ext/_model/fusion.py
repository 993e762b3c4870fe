"""Fuses the norms and activations around a model's FP8 layers, and undoes that."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from fp8ext._fusion.modules import Fused, Fusion
from fp8ext._fusion.probes import MismatchError
from fp8ext._fusion.recognition import is_candidate, recognize
from fp8ext._linear.converted import calls_own_forward, has_converted_class, set_class
from fp8ext._linear.layer import Fp8Layer
from fp8ext._linear.shared_cast import Consumer
from fp8ext._model.selection import is_experts

NOT_FUSED = "_fp8_not_fused"  # an attribute, whose name pickles hold: why


def fuse_modules(model: nn.Module) -> None:
    """Fuse what matches. The other candidates get the reason."""
    for module in model.modules():
        unfuse(module)
    experts = filter(is_experts, model.modules())
    in_experts = {module for parent in experts for module in parent.modules()}
    for module, is_by_fp8 in dict(_candidates(model)).items():
        try:
            if module in in_experts:
                raise MismatchError("experts cast its result for themselves")
            fusion = _checked_fusion(module, is_by_fp8)
        except MismatchError as error:
            if not _is_plain_mlp(module):
                vars(module)[NOT_FUSED] = str(error)
            continue
        if not isinstance(module, Fused):
            set_class(module, Fused.subclass_for(type(module)))
        vars(module).update(_fp8_fusion=fusion, _fp8_consumer=Consumer(), _fp8_dtypes={})


def unfuse(module: nn.Module) -> None:
    attributes = vars(module)
    attributes.pop(NOT_FUSED, None)
    if not isinstance(module, Fused):
        return
    attributes["_fp8_fusion"] = None  # enough where another class, such as FSDP2's, is built on it
    if has_converted_class(module):
        set_class(module, module._fp8_original)
        for name in ("_fp8_fusion", "_fp8_consumer", "_fp8_dtypes"):
            del attributes[name]


def report(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """Return by name what each fused module computes, and why the other candidates are not."""
    fused, left_alone, bypassed = {}, {}, set()
    for name, module in model.named_modules():
        fusion = vars(module).get("_fp8_fusion")
        why = fusion.why_outdated(module) if fusion else vars(module).get(NOT_FUSED)
        if module in bypassed:
            continue
        if why:
            left_alone[name] = f"not fused: {why}"
        elif fusion:
            fused[name] = str(fusion.kind)
            bypassed |= {getattr(module, child) for child, _ in fusion.bypassed}
    return fused, left_alone


def _candidates(
    module: nn.Module, above: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[nn.Module, bool]]:
    """Yield each candidate, and whether it or else its parent contains an FP8 layer."""
    if is_candidate(module):
        around = module if module._modules or not above else above[-1]
        yield module, any(isinstance(other, Fp8Layer) for other in around.modules())
    for child in module.children():
        if all(child is not ancestor for ancestor in (*above, module)):
            yield from _candidates(child, (*above, module))


def _checked_fusion(module: nn.Module, is_by_fp8: bool) -> Fusion:
    if not is_by_fp8:
        raise MismatchError("no FP8 layer is beside it")
    if not calls_own_forward(module):
        raise MismatchError("its forward is overridden")
    if getattr(module, "inplace", False) is True:
        raise MismatchError("it works in place")
    return recognize(module)


def _is_plain_mlp(module: nn.Module) -> bool:
    """Return whether it has just two layers. Its activation then has a line of its own."""
    return sum(any(True for _ in child.parameters()) for child in module.children()) == 2

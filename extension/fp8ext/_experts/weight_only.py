"""Experts whose weights are stored as FP8 only.

To fill or read them one matrix at a time, as a checkpoint has them:

    conversion.make_weight_only(site, recipe)     # takes no memory on the meta device
    for projection in interface.projections(module):
        module.clear_matrices(projection.name, device)
        module.set_matrix(projection.name, expert, matrix, part)
        module.get_matrix(projection.name, expert, part)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._experts import interface, scale_grid, stack, weight_only_gemm
from fp8ext._experts.interface import DOWN, GATE_UP, UP, Projection
from fp8ext._experts.routing import Experts, Groups
from fp8ext._linear.converted import Converted, set_class
from fp8ext._linear.save_guard import guard_savers
from fp8ext._linear.weight_only import Fp8Weight, check_scales, keeping_dtypes
from fp8ext._linear.weight_values import WeightValues, refuse_write
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES, CastConfig, cast
from fp8ext._quant.granularity import TENSOR, Block
from fp8ext._quant.recipe import Recipe
from fp8ext._quant.tensor import QuantizedTensor, decode

SCALE_SUFFIX = "_scale_inv"


def _values_property(name: str) -> property:
    def get(self: WeightOnlyExperts) -> Tensor:
        """The weight's values in its original layout, dequantized anew. They are read-only."""
        if name not in self._parameters:
            raise AttributeError(name)
        if compat.is_compiling() or compat.is_transformed():
            return self._fp8_values(name)
        if compat.is_called_to_move_parameters():
            return self._fp8_data(name)
        with torch.inference_mode(False):
            plain = self._fp8_values(name)
        values: Tensor = WeightValues(plain, self._description())
        vars(values)["_is_param"] = True  # for isinstance
        return values

    def put(self: WeightOnlyExperts, data: Any) -> None:  # for nn.DataParallel's replicas
        self._parameters[name] = data

    return property(get, put)


class WeightOnlyExperts(Experts):
    """The mixin whose 3-D parameters are E4M3 data as uint8, each with a buffer NAME_scale_inv.

    The data is experts x outputs x inputs, also where the values are transposed.
    """

    _fp8_recipe: Recipe  # for weights that it is given in high precision
    _fp8_dtype: torch.dtype  # of the values
    _fp8_name = ""  # in the model that was converted
    _fp8_aside: Mapping[str, Any] = {}  # the FP8 data of weights that are parametrized

    gate_up_proj, up_proj, down_proj = map(_values_property, (GATE_UP, UP, DOWN))

    @classmethod
    def subclass_for(cls, original: type[nn.Module]) -> type[Converted]:
        guard_savers(WeightOnlyExperts)  # here, so that unpickling does it too
        return super().subclass_for(original)

    def get_matrix(self, name: str, expert: int, part: int | None = None) -> QuantizedTensor:
        """Return an expert's matrix as outputs x inputs, without repeats among its scales.

        Of `gate_up_proj`, `part` 0 is the gate, 1 is up, and None is both.
        """
        projection, block = self._fp8_layout(name)
        outputs = projection.outputs_of(part)
        data = self._fp8_whole(name)[expert, outputs].contiguous()
        finer = block[0] and math.gcd(block[0], stack.seam_of(projection, part)), block[1]
        scales = self._fp8_scales(name)[expert]
        scales = scale_grid.spread(scales, self._fp8_data(name).shape[1:], block, finer)
        weight = Fp8Weight(data, scales[stack.bands_of(outputs, finer[0])], finer).deduplicated()
        scales = weight.scale_inv.reshape(()) if weight.block == TENSOR else weight.scale_inv
        matrix = QuantizedTensor(data, 1 / scales, scales.contiguous(), "e4m3")
        matrix._block = weight.block
        return matrix

    def set_matrix(
        self, name: str, expert: int, matrix: QuantizedTensor | Tensor, part: int | None = None
    ) -> None:
        """Store a matrix of outputs x inputs: FP8 data exactly, or values by the recipe."""
        projection, block = self._fp8_layout(name)
        outputs, data = projection.outputs_of(part), self._fp8_whole(name)
        shape = data[expert, outputs].shape
        if matrix.shape != shape:
            raise ValueError(
                f"an expert's {name} of {self._description()} is {tuple(shape)}, "
                f"not {tuple(matrix.shape)}"
            )
        if data.is_meta:
            raise ValueError(f"{name} of {self._description()} is on the meta device")
        if isinstance(matrix, Tensor):
            if part is None and stack.has_own_blocks_per_part(projection, self._fp8_recipe):
                for half in (0, 1):
                    self.set_matrix(name, expert, matrix[projection.outputs_of(half)], half)
                return
            matrix = cast(matrix.detach(), CastConfig.for_weight(self._fp8_recipe, 1))
        if matrix.format != "e4m3":
            raise ValueError(f"FP8 weights are e4m3, not {matrix.format}")
        seam = stack.seam_of(projection, part), 0
        finer = scale_grid.common_block(projection, block, matrix._block, seam)
        if finer != block:
            spread = scale_grid.spread(self._fp8_scales(name), data.shape[1:], block, finer)
            self._buffers[name + SCALE_SUFFIX] = spread
        stack.store(matrix, (data, self._fp8_scales(name)), finer, expert, outputs)

    def clear_matrices(self, name: str, device: torch.device | str) -> None:
        """Make all of a weight's matrices zero, in new memory on `device`."""
        self._fp8_set_stack(name, *stack.zeros(self._fp8_projection(name), device, TENSOR))

    def _fp8_set_stack(self, name: str, data: Tensor, scales: Tensor) -> None:
        self._parameters[name] = nn.Parameter(data, requires_grad=False)
        self._buffers[name + SCALE_SUFFIX] = scales

    def _fp8_projection(self, name: str) -> Projection:
        return interface.projection_of(self, name, self._fp8_data(name))

    def _fp8_layout(self, name: str) -> tuple[Projection, Block]:
        projection = self._fp8_projection(name)
        return projection, scale_grid.block_of(projection, self._fp8_scales(name).shape)

    def _fp8_data(self, name: str) -> Tensor:
        data = self._parameters[name] if name in self._parameters else self._fp8_aside[name]
        assert data is not None
        return data

    def _fp8_scales(self, name: str) -> Tensor:
        scales = self._buffers[name + SCALE_SUFFIX]
        assert scales is not None
        return scales

    def _fp8_whole(self, name: str) -> Tensor:
        if is_sharded(data := self._fp8_data(name)):
            raise RuntimeError(
                f"{name} of {self._description()} is stored as FP8 and sharded. Under FSDP2 it is "
                "whole only within the module that fully_shard was given, or after unshard()."
            )
        return data

    def _fp8_values(self, name: str) -> Tensor:
        (projection, block), data = self._fp8_layout(name), self._fp8_whole(name)
        scales, rows = self._fp8_scales(name), block[0] or projection.out_features
        if data.is_meta:
            values = torch.empty_like(data, dtype=self._fp8_dtype)
        elif projection.out_features % rows == 0:  # so all are one matrix of whole blocks
            values = decode(data, "e4m3", (rows, block[1]), scales, self._fp8_dtype)
        else:
            each = [decode(x, "e4m3", block, own, self._fp8_dtype) for x, own in zip(data, scales)]
            values = torch.stack(each)
        return values.transpose(1, 2).contiguous() if projection.is_transposed else values

    def _description(self) -> str:
        return f"{self._fp8_name or 'the module'} ({type(self).__name__})"

    def _fp8_checked_weight(self) -> tuple[Tensor, int]:
        data = self._fp8_whole(interface.weight_names(self)[0])
        return data, data.shape[2]

    def _fp8_project(self, name: str, x: Tensor, groups: Groups) -> Tensor:
        if dtype := compat.autocast_dtype(x):
            x = x.to(dtype)
        bias = interface.bias_of(self, name)
        if name in self._fp8_aside:
            values = getattr(self, name).to(x.dtype)
            values = values.transpose(1, 2) if interface.is_transposed(self) else values
            return weight_only_gemm.project_values(x, values, bias, groups)
        weight = self._fp8_whole(name), self._fp8_layout(name)[1], self._fp8_scales(name)
        return weight_only_gemm.project(x, *weight, bias, groups)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "weights=fp8"]))

    def __delattr__(self, name: str) -> None:
        """Keep the FP8 data aside while a parametrization, such as PEFT's, has its values."""
        if name in interface.WEIGHT_NAMES and name in self._parameters:
            self._fp8_aside = {**self._fp8_aside, name: self._parameters.pop(name)}
        else:
            super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name not in interface.WEIGHT_NAMES:
            super().register_parameter(name, param)
            return
        if name in self._fp8_aside and isinstance(param, WeightValues):
            param = self._fp8_aside[name]
        if param is None or param.dtype != torch.uint8:
            refuse_write(self._description())
        self._parameters[name] = param
        self._fp8_aside = {key: data for key, data in self._fp8_aside.items() if key != name}

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Move or cast the module, and keep its scales in float32."""
        probe = torch.empty(0, dtype=self._fp8_dtype, device=self._fp8_data(DOWN).device)
        self._fp8_dtype = fn(probe).dtype
        names = interface.weight_names(self)
        fn = keeping_dtypes(fn, [*map(self._fp8_data, names), *map(self._fp8_scales, names)])
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load FP8 data, or quantize weights in high precision, which torch would just copy."""
        loaded = {}
        for projection in interface.projections(self):
            key = prefix + projection.name
            if isinstance(weight := state_dict.get(key), Tensor):
                try:
                    scales = state_dict.get(key + SCALE_SUFFIX)
                    loaded[projection.name] = self._from_state_dict(projection, weight, scales)
                except ValueError as error:
                    rest[-1].append(f"{key}: {error}")
                    return
        for name, (data, scales) in loaded.items():
            state_dict[prefix + name] = nn.Parameter(data, requires_grad=False)
            state_dict[prefix + name + SCALE_SUFFIX] = scales
            if scales.shape != (own := self._fp8_scales(name)).shape:
                self._buffers[name + SCALE_SUFFIX] = own.new_empty(scales.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _from_state_dict(
        self, projection: Projection, weight: Tensor, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        is_values = weight.dtype in DTYPES and scales is None
        if not is_values and weight.dtype not in (torch.uint8, getattr(torch, "float8_e4m3fn", 0)):
            raise ValueError(f"expected E4M3 data with scales, or plain values, not {weight.dtype}")
        sides = projection.out_features, projection.in_features
        shape = (
            projection.experts,
            *(sides[::-1] if is_values and projection.is_transposed else sides),
        )
        if weight.shape != shape:
            raise ValueError(f"its shape is {tuple(weight.shape)}, not {shape}")
        if is_values:
            return stack.quantized(projection, weight, self._fp8_recipe)
        if scales is None:
            raise ValueError(f"its FP8 data has no {projection.name}{SCALE_SUFFIX}")
        scale_grid.block_of(projection, scales.shape)
        check_scales(scales, projection.name + SCALE_SUFFIX)
        return weight.detach().view(torch.uint8), scales.detach().float()


def to_weight_only(module: Any, name: str, recipe: Recipe) -> None:
    """Make a module of experts hold its weights quantized."""
    dtype = module._parameters[DOWN].dtype
    stacks = {
        projection.name: stack.quantized(projection, module._parameters[projection.name], recipe)
        for projection in interface.projections(module)
    }
    set_class(module, WeightOnlyExperts.subclass_for(type(module)))
    module._fp8_name, module._fp8_recipe, module._fp8_dtype = name, recipe, dtype
    for key, (data, scales) in stacks.items():
        module._fp8_set_stack(key, data, scales)


def from_weight_only(module: WeightOnlyExperts) -> None:
    """Give `module` its values as its parameters. The caller restores its class."""
    for name in interface.weight_names(module):
        module._parameters[name] = nn.Parameter(module._fp8_values(name), requires_grad=False)
        del module._buffers[name + SCALE_SUFFIX]
    for name in ("_fp8_recipe", "_fp8_dtype", "_fp8_name", "_fp8_aside"):
        vars(module).pop(name, None)

"""The layer whose weight is stored as FP8 only, for inference and under LoRA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8ext._distributed import dtensors
from fp8ext._distributed.fsdp import STILL_SHARDED, is_sharded
from fp8ext._distributed.split import Split
from fp8ext._linear import weight_only_gemm
from fp8ext._linear.converted import Converted, check_input, set_class
from fp8ext._linear.save_guard import guard_savers
from fp8ext._linear.splittable import Splittable, checked_split
from fp8ext._linear.weight_values import WeightValues, refuse_write
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES, CastConfig, cast
from fp8ext._quant.granularity import TENSOR, Block
from fp8ext._quant.recipe import BLOCK, Recipe, Role
from fp8ext._quant.tensor import decode

SCALE_KEY = "weight_scale_inv"
OTHER_SCALE_KEY = "weight_scale"  # the same numbers, in checkpoints with tensor or row scales


class Fp8Weight(NamedTuple):
    """An E4M3 weight, laid out as its layer has it."""

    data: Tensor
    scale_inv: Tensor
    block: Block

    def t(self) -> Fp8Weight:
        return Fp8Weight(self.data.t(), self.scale_inv.t(), (self.block[1], self.block[0]))

    def deduplicated(self) -> Fp8Weight:
        """Return it without the repeats among its scales that an export's one block size needs."""
        if self.block == TENSOR:
            return self
        scales, sides = self.scale_inv.reshape(grid_of(self.data.shape, self.block)), [*self.block]
        for axis, side in enumerate(self.block):
            count = scales.shape[axis]
            for wider in (0, BLOCK) if side and BLOCK % side == 0 else (0,):
                step = wider // side if wider else count
                indices = torch.arange(count, device=scales.device)
                if torch.equal(scales, scales.index_select(axis, indices - indices % step)):
                    scales, sides[axis] = scales.index_select(axis, indices[::step]), wider
                    break
        return Fp8Weight(self.data, scales, (sides[0], sides[1]))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.data.is_meta:
            return torch.empty_like(self.data, dtype=dtype)
        return decode(self.data, "e4m3", self.block, self.scale_inv, dtype)


def grid_of(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Return the shape of the scales of a weight of `shape`."""
    if block == TENSOR:
        return ()
    return tuple(-(-size // side) if side else min(size, 1) for size, side in zip(shape, block))


def block_for(shape: Sequence[int], grid: Sequence[int], known: Block | None = None) -> Block:
    """Return the block shape of a weight of `shape` that has such a grid of scales."""
    grid = (*grid, 1) if len(grid) == 1 else tuple(grid)
    if all(size == 1 for size in grid):
        return TENSOR
    if len(grid) == 2 and all(grid):
        even = shape[0] // grid[0], shape[1] // grid[1]
        for block in (known, (1, 0), (0, 1), *(() if known else ((BLOCK, BLOCK), even))):
            if block and grid_of(shape, block) == grid:
                return block
    blocks = f"blocks of {known[0]} x {known[1]}" if known and all(known) else "blocks"
    raise ValueError(
        f"scales of shape {grid} fit neither the rows nor {blocks} of a weight of shape "
        f"{tuple(shape)}"
    )


def check_scales(scale_inv: Tensor, name: str) -> None:
    scales = scale_inv.detach().float().flatten()
    if not scales.is_meta and len(bad := scales[~(scales.isfinite() & (scales > 0))]):
        raise ValueError(f"{name} holds {bad[0].item()}, but a scale must be positive and finite")


class WeightOnlyLayer(Splittable):
    """The mixin whose parameter "weight" is FP8 data as uint8. A buffer has the scales.

    That is what parameters and state dicts hold, while the attribute `weight` gives the values.
    In memory, each output's weights lie together, so those of a Conv1D are a transposed view.
    If the data is a DTensor, each rank has the scales of the whole weight.
    """

    weight_scale_inv: Tensor
    _fp8_block: Block  # of outputs x inputs
    _fp8_recipe: Recipe  # for weights that it is given in high precision
    _fp8_dtype: torch.dtype  # of the values
    _fp8_name = ""  # in the model that was converted
    _fp8_split: Split | None = None  # by tensor parallelism
    torchdynamo_force_dynamic = True  # else PyTorch 2.4 takes the parameter for `weight`

    @classmethod
    def subclass_for(cls, original: type[nn.Module]) -> type[Converted]:
        guard_savers(WeightOnlyLayer)  # here, so that unpickling does it too
        return super().subclass_for(original)

    @property
    def weight(self) -> Tensor:
        """The weight's values, dequantized anew. They cannot be written to."""
        if compat.is_compiling() or compat.is_transformed():
            return self._fp8_weight().dequantize(self._fp8_dtype)
        if compat.is_called_to_move_parameters():
            compat.check_style_can_split_bytes()
            return self._fp8_data
        if self._fp8_split:
            raise RuntimeError(
                f"the weight of {self._description()} is stored as FP8 and split among ranks. "
                "Call fp8ext.revert(model) for its values."
            )
        if is_sharded(self._fp8_data):
            raise RuntimeError(
                f"the weight of {self._description()} is stored as FP8 and sharded, so it has "
                "values only during a forward pass, or after unshard()"
            )
        with torch.inference_mode(False):
            plain = self._fp8_weight().dequantize(self._fp8_dtype)
        values: Tensor = WeightValues(plain, self._description())
        vars(values)["_is_param"] = True  # for isinstance
        return values

    @weight.setter
    def weight(self, data: Any) -> None:  # for nn.DataParallel, whose replicas get plain tensors
        self._parameters["weight"] = data

    @property
    def _fp8_data(self) -> Tensor:
        data = self._parameters["weight"]
        assert data is not None
        return data

    def _description(self) -> str:
        return f"{self._fp8_name or 'the layer'} ({type(self).__name__}({self.extra_repr()}))"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif param is not None and param.dtype == torch.uint8:
            checked_split(self, param, self._fp8_block)
            self._parameters[name] = param
        else:
            refuse_write(self._description())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        compat.check_style_can_split_bytes()
        return super().named_parameters(*args, **kwargs)

    def _adopt_split(self) -> None:
        if split := checked_split(self, self._fp8_data, self._fp8_block):
            self._fp8_split, scales = split, self.weight_scale_inv
            self._buffers[SCALE_KEY] = getattr(scales, "_local_tensor", scales)  # once replicated

    def forward(self, input: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters  # a module's __getattr__ is slow
        buffers: dict[str, Any] = self._buffers
        data, scale_inv = parameters["weight"], buffers[SCALE_KEY]
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if self._fp8_split is not None:
            return self._split_forward(input, data, scale_inv, bias, self._fp8_split)
        if not isinstance(self, nn.Linear):
            data, scale_inv = data.t(), scale_inv.t()
        out = weight_only_gemm.try_inference(input, data, self._fp8_block, scale_inv, bias)
        return self._multiply(input, data, scale_inv, bias) if out is None else out

    def _multiply(self, x: Tensor, data: Tensor, scale_inv: Tensor, bias: Tensor | None) -> Tensor:
        if is_sharded(data):
            raise RuntimeError(STILL_SHARDED)
        check_input(x, data, data.shape[1])
        if x.is_meta:
            return x.new_empty((*x.shape[:-1], len(data)))
        if dtype := compat.autocast_dtype(x):
            x = x.to(dtype)
        return weight_only_gemm.linear(x, data, self._fp8_block, scale_inv, bias)

    def _split_forward(
        self, x: Tensor, data: Any, scale_inv: Tensor, bias: Tensor | None, split: Split
    ) -> Tensor:
        scale_inv = split.local_scales(scale_inv, self._fp8_block)
        if not is_sharded(data):  # as transformers passes it for inference
            return self._multiply(x, data, scale_inv, bias)
        if data.device_mesh.ndim != split.mesh_ndim:
            raise RuntimeError(STILL_SHARDED)
        x, part, *own = dtensors.local_operands(x, data, bias, False)
        out = self._multiply(x, part, scale_inv, own[0] if own else None)
        return dtensors.distributed_output(out, data, None)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "weights=fp8"]))

    def _oriented(self, weight: Fp8Weight) -> Fp8Weight:
        """Turn a weight from outputs x inputs to the layer's own shape, or back."""
        return weight if isinstance(self, nn.Linear) else weight.t()

    def _fp8_weight(self) -> Fp8Weight:
        block = self._fp8_block if isinstance(self, nn.Linear) else self._fp8_block[::-1]
        return Fp8Weight(self._fp8_data.detach(), self.weight_scale_inv, block)

    def _quantize(self, weight: Any) -> Fp8Weight:
        if is_sharded(weight):  # one layer at a time is whole, so that all ranks get all scales
            values = weight.detach().full_tensor() if not weight.is_meta else _like_whole(weight)
            whole = self._quantize(values)
            return whole._replace(data=dtensors.split_like(whole.data, weight))
        recipe, weight = self._fp8_recipe, weight.detach()
        weight = weight if isinstance(self, nn.Linear) else weight.t()
        block = recipe.block_of(Role.WEIGHT, 1)
        if weight.is_meta:
            scale_inv = weight.new_empty(grid_of(weight.shape, block), dtype=torch.float32)
            return self._oriented(Fp8Weight(weight.to(torch.uint8), scale_inv, block))
        q = cast(weight, CastConfig.for_weight(recipe, 1))
        return self._oriented(Fp8Weight(q.codes, q.scale_inv, block))

    def _laid_out(self, given: Fp8Weight) -> tuple[nn.Parameter, Tensor, Block]:
        grid = grid_of(given.data.shape, given.block)
        given = given._replace(scale_inv=given.scale_inv.float().reshape(grid))
        data, scale_inv, block = self._oriented(given)
        own = self._oriented(Fp8Weight(data.contiguous(), scale_inv.contiguous(), block))
        return nn.Parameter(own.data, requires_grad=False), own.scale_inv, block

    def _set_weight(self, given: Fp8Weight) -> None:
        data, scale_inv, self._fp8_block = self._laid_out(given)
        self.weight = data
        self.register_buffer(SCALE_KEY, scale_inv)

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Move or cast the layer, and keep its scales in float32."""
        probe = torch.empty(0, dtype=self._fp8_dtype, device=self._fp8_data.device)
        self._fp8_dtype = fn(probe).dtype
        fn = keeping_dtypes(fn, [self._fp8_data, self.weight_scale_inv])
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in () if keep_vars else (prefix + "weight", prefix + SCALE_KEY):
            destination[key] = destination[key].contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Load FP8 data, or quantize a weight in high precision, which torch would just copy."""
        key, errors = prefix + "weight", rest[-1]
        weight = state_dict.get(key)
        if isinstance(weight, Tensor) and weight.shape == self._fp8_data.shape:
            other = state_dict.pop(prefix + OTHER_SCALE_KEY, None)
            try:
                given = self._from_state_dict(weight, state_dict.get(prefix + SCALE_KEY, other))
                if self._fp8_split:
                    self._fp8_split.check_blocks(given.block, self._description())
            except ValueError as error:
                errors.append(f"{key}: {error}")
                return
            state_dict[key], scale_inv, self._fp8_block = self._laid_out(given)
            state_dict[prefix + SCALE_KEY] = scale_inv
            if scale_inv.shape != self.weight_scale_inv.shape:
                self.weight_scale_inv = torch.empty_like(scale_inv, device=self._fp8_data.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _from_state_dict(self, weight: Tensor, scale_inv: Tensor | None) -> Fp8Weight:
        if weight.dtype in DTYPES and scale_inv is None:
            return self._quantize(weight)
        if weight.dtype not in (torch.uint8, getattr(torch, "float8_e4m3fn", None)):
            raise ValueError(f"expected E4M3 data with scales, or plain values, not {weight.dtype}")
        if scale_inv is None:
            raise ValueError(f"its FP8 data has no {SCALE_KEY}")
        check_scales(scale_inv, SCALE_KEY)
        own = self._fp8_weight()
        is_own = scale_inv.shape == own.scale_inv.shape
        block = own.block if is_own else block_for(weight.shape, scale_inv.shape)
        data = weight.detach()  # a DTensor may have no view as another type
        data = data if data.dtype == torch.uint8 else data.view(torch.uint8)
        return Fp8Weight(data, scale_inv.detach(), block)


def keeping_dtypes(fn: Any, kept: Sequence[Tensor]) -> Any:
    """Return the function of `Module._apply`, but such that it only moves the `kept` tensors."""

    def apply(tensor: Tensor) -> Any:
        result = fn(tensor)
        is_kept = result.dtype != tensor.dtype and any(tensor is own for own in kept)
        return tensor.to(result.device) if is_kept else result

    return apply


def _like_whole(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


def to_weight_only(layer: Any, name: str, recipe: Recipe, given: Fp8Weight | None = None) -> None:
    """Make `layer` hold the `given` weight, or else its own weight quantized."""
    weight = layer._parameters["weight"]
    if not isinstance(layer, WeightOnlyLayer):
        layer._fp8_dtype = weight.dtype
        set_class(layer, WeightOnlyLayer.subclass_for(type(layer)))
    layer._fp8_name, layer._fp8_recipe = name, recipe
    layer._set_weight(given or layer._quantize(weight))
    layer._adopt_split()


def from_weight_only(layer: WeightOnlyLayer) -> None:
    """Give `layer` its values as its parameter. The caller restores its class."""
    stored: Any = layer._fp8_weight()
    if split := layer._fp8_split:
        if stored.data.device_mesh.ndim != split.mesh_ndim:
            raise RuntimeError(f"FSDP2 has sharded {layer._description()}, so it stays FP8")
        scales = split.local_scales(stored.scale_inv, stored.block)
        part = Fp8Weight(stored.data.to_local(), scales, stored.block)
        values = dtensors.with_part(part.dequantize(layer._fp8_dtype), stored.data)
    else:
        values = stored.dequantize(layer._fp8_dtype).contiguous()
    layer._parameters["weight"] = nn.Parameter(values, requires_grad=False)
    del layer.weight_scale_inv
    for name in ("_fp8_block", "_fp8_recipe", "_fp8_dtype", "_fp8_name", "_fp8_split"):
        vars(layer).pop(name, None)

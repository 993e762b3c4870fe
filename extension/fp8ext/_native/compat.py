"""All that differs between PyTorch releases."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
CPU = torch.device("cpu")

_library = getattr(torch, "library", None)
_increment_version = getattr(torch.autograd.graph, "increment_version", None)  # from 2.1
CAN_COMPILE = hasattr(_library, "register_fake")  # from 2.4
GRAD_SCALER_SETS_ATTRIBUTES = RELEASE >= (2, 0)  # on an optimizer that skips steps by itself

# Options of a custom op that mode="reduce-overhead" must leave out of its graphs. Before 2.9, the
# op's CPU tensor does that, by keeping the whole compiled function out of them.
OUTSIDE_CUDA_GRAPHS: Any = {"tags": (torch.Tag.cudagraph_unsafe,)} if RELEASE >= (2, 9) else {}

is_compiling: Callable[[], bool] = torch.compiler.is_compiling if CAN_COMPILE else lambda: False
_count_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", int)  # from 1.13
_has_transforms = getattr(torch._C, "_are_functorch_transforms_active", bool)  # from 2.0
_has_autocast = getattr(torch._C, "_is_any_autocast_enabled", None) or (
    lambda: torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
)


def is_transformed() -> bool:
    """Return whether a transform of torch.func is under way."""
    return bool(_has_transforms())


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_plain_eager() -> bool:
    """Return whether no compiler, transform, forward AD, dispatch mode or autocast is at work."""
    return not (
        is_compiling()
        or _has_transforms()
        or forward_ad._current_level >= 0
        or _count_modes()
        or _has_autocast()
    )


def is_counting_flops() -> bool:
    for index in range(_count_modes()):
        kinds = type(torch._C._get_dispatch_stack_at(index)).__mro__
        if any(kind.__module__ == "torch.utils.flop_counter" for kind in kinds):
            return True
    return False


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """Return autocast's type for the device of `x`, or None where it is off."""
    if CAN_COMPILE:
        kind = "cuda" if x.is_cuda else "cpu"  # a device takes long to name its type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if x.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def is_dense(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (RELEASE >= (1, 12) and x.is_nested)


def onednn_has_bfloat16() -> bool:
    try:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    except (AttributeError, RuntimeError):  # an old release, or one without oneDNN
        return bool(torch.backends.mkldnn.is_available())


def compiles_without_vectors() -> bool:
    """Return whether Inductor has silently given up on this processor's vector instructions."""
    module = "cpu_vec_isa" if RELEASE >= (2, 5) else "codecache"
    found = importlib.import_module(f"torch._inductor.{module}").pick_vec_isa()
    return not found and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def custom_op(name: str, schema: str, function: Any, fake: Any, **options: Any) -> Any:
    """Declare `function` as an op that torch.compile does not trace. `fake` gives its shapes."""
    op = torch.library.custom_op(name, function, mutates_args=(), schema=schema, **options)
    op.register_fake(fake)
    return op


def direct(op: Any) -> Any:
    """Return an op of the binding without the Python around it that picks an overload."""
    return getattr(getattr(op, "default", None), "_op", op)


def direct_apply(function: Any) -> Any:
    """Return an autograd function's `apply` without the Python around it that serves torch.func."""
    return super(torch.autograd.Function, function).apply


def version_of(x: torch.Tensor) -> int:
    """Return the count of in-place writes, which a tensor from inference mode does not keep."""
    return 0 if x.is_inference() else x._version


def bump_version(x: torch.Tensor) -> None:
    """Tell autograd and the transpose cache of a write that torch has not made."""
    if x.is_inference():
        return
    if _increment_version:
        _increment_version(x)
    else:
        x.view(-1)[:0].zero_()  # a view shares the counter


def outside_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    disable = getattr(torch, "_disable_dynamo", None)
    return disable(function) if disable else function


def on_optimizer_step(callback: Callable[[Any], None]) -> None:
    module = importlib.import_module("torch.optim.optimizer")
    if hasattr(module, "register_optimizer_step_post_hook"):  # from 2.0
        module.register_optimizer_step_post_hook(outside_compile(lambda opt, *_: callback(opt)))
        return
    # 1.11 to 1.13 have no hook, but run step() in a profiler range whose caller has the optimizer.
    # Wrapping step() itself would miss each optimizer whose scheduler has taken hold of it.
    scope: Any = torch.autograd.profiler.record_function
    leave = scope.__exit__

    @functools.wraps(leave)
    def leave_and_call(self: Any, error: Any, *rest: Any) -> Any:
        if error is None and self.name.startswith("Optimizer.step#"):
            callback(sys._getframe(1).f_locals["args"][0])  # of the wrapper around step()
        return leave(self, error, *rest)

    scope.__exit__ = leave_and_call


def load_optimizer_state(
    optimizer: Any, load: Callable[[Any], None], state_dict: Any, edit: Callable[[Any], Any]
) -> None:
    """Call torch's `load`, and let `edit` replace the state dict after the user's hooks."""
    if not hasattr(optimizer, "register_load_state_dict_pre_hook"):  # before 2.1
        return load(edit(state_dict))
    with optimizer.register_load_state_dict_pre_hook(lambda _, given: edit(given)):
        return load(state_dict)


def on_module_registration(callback: Callable[[torch.nn.Module, str, Any], None]) -> None:
    """Call back with parent, name and child when a module gets a child. Not before 2.0."""
    register = getattr(torch.nn.modules.module, "register_module_module_registration_hook", None)
    if register:
        register(callback)


def around_join(manager: Callable[[Any], Any]) -> None:
    """Run each `Join` context, as of DDP's `join`, within `manager(joinables)`."""
    # Up to 2.14 it has no hook, and the joinables keep no trace of its end.
    join = importlib.import_module("torch.distributed.algorithms.join").Join
    enter, leave = join.__enter__, join.__exit__

    def enter_both(self: Any) -> Any:
        self._fp8_stack = contextlib.ExitStack()
        if self._enable:
            self._fp8_stack.enter_context(manager(self._joinables))
        return enter(self)

    def leave_both(self: Any, *error: Any) -> Any:
        stack = vars(self).pop("_fp8_stack", contextlib.ExitStack())
        stack.push(functools.partial(leave, self))
        return stack.__exit__(*error)

    join.__enter__, join.__exit__ = enter_both, leave_both


def is_within_another_step() -> bool:
    """Return whether the optimizer that has just stepped was called by another, as in ZeRO."""
    # 1.11 to 2.14 have no hook for a step() that raises, so a depth counter would go wrong.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames]
    return callers.count(("torch.optim.optimizer", "wrapper")) > 1


def is_called_by_dcp() -> bool:
    """Return whether the caller's caller is torch.distributed.checkpoint's state dict code."""
    # Up to 2.14, it has no hook by which a module could name state that is no buffer.
    return sys._getframe(2).f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"


def is_called_to_move_parameters() -> bool:
    """Return whether the caller's caller swaps, shards, saves or offloads registered parameters."""
    # They fetch a parameter by `getattr`, and put the result into `_parameters`.
    movers = (
        *("torch.nn.utils._named_member_accessor", "torch.nn.utils.stateless"),
        *("torch.distributed.fsdp.", "torch.distributed._composable."),
        *("torch.distributed.checkpoint.", "torch.distributed.tensor."),
        *("accelerate.utils.modeling", "accelerate.utils.other"),
    )
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(movers)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@contextlib.contextmanager
def on_parameter_registration(replace: Callable[..., Any]) -> Iterator[None]:
    """Let `replace` exchange each parameter as a module registers it. Not before 2.0."""
    register = getattr(torch.nn.modules.module, "register_module_parameter_registration_hook", None)
    with register(replace) if register else contextlib.nullcontext():
        yield


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets and hasattr(torch, "_foreach_copy_"):  # from 2.1
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def global_rank(group: Any, rank: int) -> int:
    if group is dist.group.WORLD:
        return rank
    find = getattr(dist, "get_global_rank", None)  # from 1.13
    return int((find or dist.distributed_c10d._get_global_rank)(group, rank))


def supports_send_recv(group: Any, device_type: str) -> bool:
    """Return whether `group` can send such a device's tensors to one rank. gloo cannot on a GPU."""
    backends = str(getattr(dist, "get_backend_config", dist.get_backend)(group))
    if ":" not in backends:  # before 2.0 a group has one
        backends = f"{'cuda' if backends == 'nccl' else 'cpu'}:{backends}"
    return f"{device_type}:" in backends.replace("cuda:gloo", "")


def why_no_fp8_gather() -> str | None:
    """Return why FP8 all-gather cannot work: in 2.4 and 2.5, FSDP2 hides its param_dtype."""
    if RELEASE >= (2, 6):
        return None
    return f"FP8 all-gather needs FSDP2 of PyTorch 2.6 or newer, and this is {torch.__version__}"


def reshards_to_fewer_ranks(model: torch.nn.Module | None, shard_type: type) -> bool:
    """Return whether FSDP2 has a number as reshard_after_forward for a shard of this type."""
    for module in model.modules() if model else ():
        state = getattr(module, "_get_fsdp_state", lambda: None)()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or [getattr(state, "_fsdp_param_group", None)]:
            shards = (param._sharded_local_tensor for param in getattr(group, "fsdp_params", ()))
            if getattr(group, "_use_post_forward_mesh", False) and shard_type in map(type, shards):
                return True
    return False


def has_fused_adamw(device: torch.device) -> bool:
    return RELEASE >= (2, 4) if device.type == "cpu" else RELEASE >= (2, 1)


def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Return torch's best attention, in which several heads of `q` share one of `k` and `v`."""
    functional = torch.nn.functional
    if RELEASE >= (2, 5):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if RELEASE >= (2, 0):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    future = q.new_full((q.shape[2],) * 2, -torch.inf, dtype=torch.float32).triu(1).to(q.dtype)
    scores: torch.Tensor = q @ k.transpose(2, 3) * q.shape[3] ** -0.5 + future
    return scores.softmax(-1) @ v


def has_fused_attention(device: torch.device) -> bool:
    """Return whether torch's flash attention gives its log-sum-exp, and takes a scale."""
    if device.type == "cpu":
        return RELEASE >= (2, 3)
    built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    return RELEASE >= (2, 2) and built() and torch.cuda.get_device_capability(device) >= (8, 0)


def why_no_tensor_parallelism() -> str | None:
    if RELEASE >= (2, 6):
        return None
    return f"FP8 tensor parallelism needs PyTorch 2.6 or newer, and this is {torch.__version__}"


PARALLEL_STYLES = "torch.distributed.tensor.parallel.style"

FROM_OWN_COPY: Any = {"src_data_rank": None} if RELEASE >= (2, 7) else {}  # for distribute_tensor


def check_style_can_split_bytes() -> None:
    """Raise if the caller's caller is a parallel style that makes all its parameters trainable."""
    if RELEASE < (2, 11) and sys._getframe(2).f_globals.get("__name__") == PARALLEL_STYLES:
        raise RuntimeError(
            "parallelize_module needs PyTorch 2.11 or newer to split FP8 weights, and this is "
            f"{torch.__version__}. Parallelize first, and convert afterwards."
        )


def is_called_by_fsdp() -> bool:
    """Return whether FSDP2, whose shards look like tensor parallelism's, is setting an attribute.

    The caller is a `__setattr__`, which those of subclasses may have called.
    """
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__setattr__" and frame.f_back:
        frame = frame.f_back
    caller = str(frame.f_globals.get("__name__"))
    return caller.startswith(("torch.distributed.fsdp.", "torch.distributed._composable."))


def closure_of(function: Any) -> dict[str, Any]:
    """Return the variables that `function` has captured. A parallel style leaves no other trace."""
    cells = getattr(function, "__closure__", None) or ()
    found = {}
    for name, cell in zip(function.__code__.co_freevars if cells else (), cells):
        with contextlib.suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


def style_layouts(hook: Any, method: str) -> Any:
    """Return the input or output layouts of a hook that calls this method of a parallel style."""
    known = closure_of(hook)
    call = known.get("input_fn") or known.get("output_fn")
    function: Any = getattr(call, "func", None)
    name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    return call.args[0] if call and name == (PARALLEL_STYLES, method) else None


def after_prepare_module_input(callback: Callable[[torch.nn.Module], None]) -> None:
    """Call back with each module that `PrepareModuleInput` is applied to. It has no hook."""
    style = importlib.import_module(PARALLEL_STYLES).PrepareModuleInput
    apply = style._apply

    @functools.wraps(apply)
    def apply_and_call(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = apply(self, module, *args, **kwargs)
        callback(module)
        return result

    style._apply = apply_and_call


def arrived(x: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor in the result of one of DTensor's asynchronous collectives."""
    wait = getattr(x, "trigger_wait", None)
    return wait() if wait else x


def is_guessing_a_gradient() -> bool:
    """Return whether AOTAutograd is deriving the type of a graph output's gradient from its own."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name.startswith("coerce_tangent") for frame in frames)


def all_gather_flat(whole: torch.Tensor, part: torch.Tensor, group: Any) -> None:
    gather = getattr(dist, "all_gather_single", None)  # its name from 2.13
    (gather or dist.all_gather_into_tensor)(whole, part, group=group)


# Whether a GPU's flash attention for sequences of several lengths takes a window, gives its
# log-sum-exp as (heads, tokens), and keeps dropout's seed and offset in one tensor.
HAS_VARLEN_ATTENTION = RELEASE >= (2, 8)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default type. Not before 2.2, whose CPU lacks many ops for 16 bits."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype if RELEASE >= (2, 2) else before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

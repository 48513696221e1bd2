"""The private names, error texts and patches of torch's FSDP, DTensor and collectives."""

import copy
import functools
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainprep._compat.torch import EagerDispatchMode, no_torch_function, patched, unobserved


class BeforeCollectives(EagerDispatchMode):
    """In its block, tells `announce` of each operator that involves other ranks, before it runs."""

    def __init__(self, announce: Callable[[str], object]) -> None:
        super().__init__()
        self._announce = announce

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls.__module__.startswith("torch.distributed") for cls in types):
            return NotImplemented  # a DTensor's own dispatch makes its collectives, which come here
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            name = func.__name__.partition(".")[0].strip("_")
            if any(word in name.replace("_", "") for word in _COLLECTIVES):
                with unobserved():
                    self._announce(name + _fsdp_purpose())
        return func(*args, **(kwargs or {}))


_COLLECTIVES = ("reduce", "gather", "scatter", "broadcast", "alltoall", "barrier")


def _fsdp_purpose() -> str:
    """The weights that FSDP2 is exchanging. Its collectives would pair those of any two units."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("foreach_all_gather", "foreach_reduce"):
            weights = frame.f_locals.get("fsdp_params", ())
            return f" for {', '.join(str(each._param_fqn) for each in weights)}"
        frame = frame.f_back
    return ""


def adjust_fsdp(model: nn.Module) -> None:
    """Work around two ways in which a model under FSDP2 would train wrongly, without an error."""
    for group in fsdp_parts(model.modules()):
        if hasattr(group, "fsdp_params") and group.device.type == "cpu":
            group.force_sum_reduction_for_comms = True  # gloo's average in torch 2.8 only sums
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase) and is_under_fsdp(layer):
            vars(layer)["flatten_parameters"] = _leave_in_place


def _leave_in_place() -> None:
    """cuDNN would move an RNN's gathered weights to a buffer that no later gather writes to."""


def waited_for(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of a functional collective; any other as it is."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if not isinstance(tensor, getattr(module, "AsyncCollectiveTensor", ())):
        return tensor
    result: Tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    return result


@contextmanager
def traceable_dtensors() -> Iterator[None]:
    """Show function modes the ways into and out of a DTensor, each as one function."""
    from torch.distributed.tensor import DTensor

    def shown(function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.overrides.has_torch_function(args[:1]):
                return torch.overrides.handle_torch_function(function, args[:1], *args, **kwargs)
            return function(*args, **kwargs)

        return call

    with ExitStack() as undo:
        for name in ("from_local", "to_local", "redistribute", "full_tensor"):
            undo.callback(setattr, DTensor, name, before := vars(DTensor)[name])
            new = shown(getattr(DTensor, name))
            setattr(DTensor, name, staticmethod(new) if isinstance(before, staticmethod) else new)
        yield


def fsdp_parts(modules: Iterable[nn.Module]) -> list[Any]:
    """The objects in which FSDP2 keeps the state of these modules."""
    parts: list[Any] = []
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in modules:
        if isinstance(module, sharded):
            state = module._get_fsdp_state()
            parts += [state, state._state_ctx, state._comm_ctx]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                parts += [group, group.comm_ctx, *group.fsdp_params]
    return list({id(part): part for part in parts}.values())


@contextmanager
def zeros_for_missing_gradients(
    units: list[nn.Module], note: Callable[[Tensor, bool], None]
) -> Iterator[None]:
    """In the block, FSDP2 reduces a gradient for each weight that trains, if only one of zeros.

    `note` gets the shard of each such weight, and whether its gradient is a real one.
    """

    def reduce(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
        for each in group.fsdp_params:
            if (weight := getattr(each, "_unsharded_param", None)) is None:
                continue
            if weight.grad is not None or each.unsharded_accumulated_grad is not None:
                note(each.sharded_param, True)
            elif weight.requires_grad:
                weight.grad = torch.zeros_like(weight)
                note(each.sharded_param, False)
        post_backward(*args)

    # On the objects, and not with `patched`, as a GPU's backward runs in another thread.
    with ExitStack() as undo:
        for part in fsdp_parts(units):
            if hasattr(part, "fsdp_params"):
                part.post_backward = functools.partial(reduce, part, part.post_backward)
                undo.callback(delattr, part, "post_backward")
        yield


def called_units(units: list[nn.Module]) -> list[int]:
    """A number for each call of a unit with weights since the last backward."""
    parts = fsdp_parts(units)
    numbers = {id(part): number for number, part in enumerate(parts)}
    calls = (group for part in parts for group in getattr(part, "post_forward_order", ()))
    return [numbers[id(group)] for group in calls]


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this module, or on one around it."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


@contextmanager
def kept_local_tensors(tensors: Iterable[Any]) -> Iterator[None]:
    """FSDP2's first forward may give a DTensor a padded copy of its shard. This undoes that."""
    before = [(tensor, tensor._local_tensor) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, shard in before:
            tensor._local_tensor = shard


def start_fsdp_afresh(parts: list[Any], link: Callable[[Tensor, Tensor], None]) -> None:
    """Have FSDP2 let go of all that a step has left, without freeing it. The caller puts it back.

    From here on function modes do not see it gather, and `link` gets each gathered parameter with
    its shard.
    """

    def wait(group: Any, wait_for_unshard: Callable[[], None]) -> None:
        wait_for_unshard()
        for each in group.fsdp_params:
            if hasattr(each, "_unsharded_param"):
                link(each._unsharded_param, each.sharded_param)

    def unseen(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            return method(*args, **kwargs)

    fresh = {
        **dict.fromkeys(("reduce_grads", "all_reduce_grads", "reshard_after_backward"), True),
        **dict.fromkeys(("_all_gather_result", "_partial_reduce_output"), None),
        **dict.fromkeys(("iter_forward_root", "unsharded_accumulated_grad"), None),
        "is_last_backward": True,
    }
    for part in parts:
        table = vars(part)
        table.update({name: value for name, value in fresh.items() if name in table})
        for name in table.keys() & {"all_gather_outputs", "_unsharded_inner_tensors"}:
            table[name] = []
        table.pop("_unsharded_param", None)
    for group in (part for part in parts if hasattr(part, "fsdp_params")):
        group._to_sharded()
        group.wait_for_unshard = functools.partial(wait, group, group.wait_for_unshard)
        for name in ("lazy_init", "unshard", "wait_for_unshard", "reshard"):
            setattr(group, name, functools.partial(unseen, getattr(group, name)))


def is_flat_shard(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has left only a piece in it, without the shape of the whole."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "ds_id")


@contextmanager
def before_sharding(call: Callable[[], None]) -> Iterator[None]:
    """In the block, `fully_shard` and tensor parallelism make `call` before they read a module."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    def made(original: Callable[..., None], *args: Any) -> None:
        call()
        original(*args)

    def logged(original: Callable[[str], None], name: str) -> None:
        if name.endswith((".parallelize_module", ".distribute_module")):
            call()
        original(name)

    with patched(FSDPState, "__init__", made), patched(torch._C, "_log_api_usage_once", logged):
        yield


def met_a_shard(error: BaseException) -> bool:
    """Whether an operator failed as it was given a DTensor together with a plain tensor."""
    return "mixed torch.Tensor and DTensor" in str(error)


def optimizer_refused_by_shards(error: BaseException) -> str | None:
    """The optimizer's class, if DTensor has raised the error in its step, outside the closure."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if not (met_a_shard(error) or modules[-1].startswith("torch.distributed.tensor")):
        return None
    for frame, module in zip(reversed(frames), reversed(modules), strict=True):
        if "lightning" in module.partition(".")[0]:
            break
        if isinstance(owner := frame.f_locals.get("self"), torch.optim.Optimizer):
            return type(owner).__name__
    return None


def copy_without_sharding(model: nn.Module, memo: dict[int, Any]) -> Any:
    """A deep copy that lacks the classes, state and hooks of FSDP2 and of tensor parallelism."""

    def is_theirs(value: Any) -> bool:
        maker = getattr(value, "func", value)
        return str(getattr(maker, "__module__", "")).startswith("torch.distributed")

    modules = list(model.modules())
    for module in modules:
        bases = type(module).__bases__
        is_swapped = bases[0].__name__ == "FSDPModule"
        memo[id(module)] = object.__new__(bases[1] if is_swapped else type(module))
    for module in modules:
        state = {
            name: OrderedDict((key, hook) for key, hook in value.items() if not is_theirs(hook))
            if name.endswith("_hooks") and isinstance(value, dict)
            else value
            for name, value in vars(module).items()
            if not name.startswith(("__composable_api", "_is_fsdp", "_fsdp", "_compiled_call"))
        }
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    return memo[id(model)]


def refused_a_scalar(error: BaseException) -> bool:
    """Whether `fully_shard` met a parameter without axes."""
    return isinstance(error, ValueError) and "support scalar parameters" in str(error)

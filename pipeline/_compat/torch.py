"""torch's private names, stack frames and patches, so that an upgrade has one file to check."""

import copy
import errno
import functools
import os
import re
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from types import FrameType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

no_torch_function = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
no_subclass_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
is_vmapped = torch._C._functorch.is_functorch_wrapped_tensor
weight_norm = torch._weight_norm

# A module's live tables, by name. Entries may be None.
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
forward_hooks: Callable[[nn.Module], Any] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], Any] = attrgetter("_forward_pre_hooks")
load_post_hooks: Callable[[nn.Module], Any] = attrgetter("_load_state_dict_post_hooks")
state_dict_hooks: Callable[[nn.Module], Any] = attrgetter("_state_dict_hooks")
load_pre_hooks: Callable[[nn.Module], Any] = attrgetter("_load_state_dict_pre_hooks")

# The base classes of layers in all their dimensions.
ConvBase = nn.modules.conv._ConvNd
NormBase = nn.modules.batchnorm._NormBase
BatchNormBase = nn.modules.batchnorm._BatchNorm
POOL_BASES = (
    nn.modules.pooling._AdaptiveAvgPoolNd,
    nn.modules.pooling._AdaptiveMaxPoolNd,
    nn.modules.pooling._AvgPoolNd,
    nn.modules.pooling._MaxPoolNd,
)

#: By dotted class name, as importing Dynamo is slow: the attribute that holds a wrapper's model.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
}
#: The lists in which an RNN holds its own weights again.
RNN_WEIGHT_LISTS = frozenset({"_flat_weights", "_flat_weight_refs", "_all_weights"})
#: The attributes in which a lazy layer keeps the handles of its hooks.
LAZY_HOOKS = ("_initialize_hook", "_load_hook")
#: The function of torch.nn.init that draws for `trunc_normal_`.
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
#: Where a CPU generator's serialised state holds the 624 words of its Mersenne Twister.
TWISTER_WORDS = slice(24, 24 + 624 * 8)
#: These log a traceback for each operator that fails on fake tensors, and then raise it as well.
FAKE_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)

# The two operators behind Module.to, and the one behind stacked experts.
to_copy = torch.ops.aten._to_copy.default
read_number = torch.ops.aten._local_scalar_dense.default
unsafe_view = torch.ops.aten._unsafe_view.default
lazy_clone = torch.ops.aten._lazy_clone.default
can_share_data = torch.ops.aten._has_compatible_shallow_copy_type.default
grouped_mm = torch.ops.aten._grouped_mm.default

#: Whether an operator writes to any of its arguments.
is_mutable: Callable[[Any], bool] = attrgetter("_schema.is_mutable")
has_symbolic_shape: Callable[[Tensor], bool] = attrgetter("_has_symbolic_sizes_strides")


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    supports_higher_order_operators = True
    _saved_flags: ClassVar[dict[str, Any]] = {}

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # torch saves its global "in a mode" flags on a stack per mode. Modes that overlap in two
        # threads would leave them set, and torch 2.8 then compiles nothing. So they share stacks.
        for name in [name for name in vars(self) if name.endswith("dispatch_mode_flags")]:
            setattr(self, name, self._saved_flags.setdefault(name, getattr(self, name)))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def eager() -> AbstractContextManager[Any]:
    """Run compiled code eagerly in the block. Nothing is compiled unless Dynamo is imported."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that takes memory only once it is written; None if the storage does not allow it."""
    # Memory that NumPy or a mapped file owns is not resizable, and must keep its address.
    if tensor.layout != torch.strided or not tensor.untyped_storage().resizable():
        return None
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def with_own_worker(loader: T) -> T:
    """A copy of a DataLoader that shares no persistent worker with it, and starts only one."""
    twin = copy.copy(loader)
    vars(twin).update(num_workers=1, persistent_workers=False, _iterator=None)
    return twin


def modules_in_calls(outermost: Callable[..., Any]) -> list[nn.Module]:
    """The modules in the variables of the calls that are under way inside `outermost`."""
    found: list[nn.Module] = []
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not outermost.__code__:
        found += [each for each in frame.f_locals.values() if isinstance(each, nn.Module)]
        frame = frame.f_back
    return found


@contextmanager
def meta_as_cpu(owner: type) -> Iterator[None]:
    """In the block, `torch.device("meta")` is the CPU for Lightning and for `owner`'s project.

    Other libraries keep it, as `from_pretrained` counts on what it makes there.
    """
    from torch.utils._device import DeviceContext

    homes = {cls.__module__.partition(".")[0] for cls in owner.__mro__} - {"torch"}

    def made(original: Callable[..., None], context: Any, device: Any) -> None:
        frame: Any = sys._getframe()
        while frame.f_globals is globals():
            frame = frame.f_back
        is_own = str(frame.f_globals.get("__name__")).partition(".")[0] in homes
        original(context, "cpu" if is_own and torch.device(device).type == "meta" else device)

    with patched(DeviceContext, "__init__", made):
        yield


@contextmanager
def sparing_loops(modules: list[nn.Module]) -> Iterator[None]:
    """Let the block add and remove layers while its caller is in a loop over them.

    The loop goes on with the new layers where they have the old names, and else with the old ones.
    """
    tables = [(each, each._modules) for each in modules if isinstance(each._modules, dict)]
    for module, table in tables:
        vars(module)["_modules"] = table.copy()
    yield
    for module, table in tables:
        if list(table) == list(module._modules):
            table.update(module._modules)
            vars(module)["_modules"] = table


def reseed_quietly() -> None:
    """Move the CPU's generator to an unrelated stream, and keep its initial seed."""
    seed = int(torch.randint(1 << 32, (), device="cpu"))
    initial = torch.get_rng_state()[:8]
    torch.default_generator.manual_seed(seed)
    state = torch.get_rng_state()
    state[:8] = initial
    torch.set_rng_state(state)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


@contextmanager
def unobserved() -> Iterator[None]:
    """Run a recorder's own operations without function modes and without autocast."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def dispatches(tensor: Tensor) -> bool:
    """Whether the tensor's class runs operators itself, as fake tensors and placeholders do."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors, for dispatching subclasses (placeholders, shards) and under vmap."""
    return not (dispatches(tensor) or is_vmapped(tensor) or tensor.is_meta)


def write_count(tensor: Tensor) -> int:
    """Goes up with every in-place write to the tensor, or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def step_hooks(tensor: Tensor) -> dict[int, object]:
    """The live table of `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


def storage_free(
    cls: type[Tensor], shape: Any, stride: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a dispatching subclass that has metadata and no memory."""
    return Tensor._make_wrapper_subclass(
        cls, shape, stride, dtype=dtype, device=device, storage_size=0
    )


def without_dynamo(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, never compiled. Dynamo is imported at its first call, not before."""
    return torch._compile._disable_dynamo(function)


@contextmanager
def without_modes() -> Iterator[None]:
    """Run a block outside every function mode and dispatch mode."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


def composite_kernel(op: Any) -> Any:
    """The kernel that spells `op` in other operators, if it has one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    known = torch._C._dispatch_has_kernel(op.name())
    if known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def is_plain_operator(op: Any) -> bool:
    """False for a higher-order operator, such as `cond`, which runs other operators."""
    return hasattr(op, "_schema")


def is_accelerator_only(op: Any) -> bool:
    """Whether `op` is one of torch's own, and the CPU has no kernel for it."""
    on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C.DispatchKey.CPU)
    return op.namespace == "aten" and not on_cpu


_BATCH_NORMS = tuple(
    getattr(torch.ops.aten, f"{maker}_batch_norm") for maker in ("native", "cudnn", "miopen")
)


@functools.cache
def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that `op` declares it writes to."""
    arguments = enumerate(op._schema.arguments) if hasattr(op, "_schema") else ()
    return [(at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of `op` writes to."""
    if getattr(op, "overloadpacket", None) in _BATCH_NORMS:  # their schemas do not say so
        values = args[3:5] if args[5] else []
    else:
        values = [args[at] if at < len(args) else kwargs.get(k) for at, k in written_arguments(op)]
    lists = (each if isinstance(each, (list, tuple)) else [each] for each in values)
    return [item for each in lists for item in each if isinstance(item, Tensor)]


def in_autograd_function() -> bool:
    """Whether this is the forward of a torch.autograd.Function, as a reentrant checkpoint is."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensors_are_hooked() -> bool:
    """Whether saved-tensor hooks are active, as they are in a non-reentrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


_ACCUMULATOR = torch._C._functions.AccumulateGrad
_backward_patch = threading.RLock()


@contextmanager
def hidden_from_ddp(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Let this thread's `backward()` fill `.grad` without DDP's knowledge, and undo that after.

    DDP hooks each leaf's accumulator, and counts a backward that it did not ask for towards its
    first step. `autograd.grad` runs no accumulator, so every backward is turned into that, also
    those that a reentrant checkpoint starts inside it.
    """
    thread, before = threading.get_ident(), WeakIdKeyDictionary()

    def run_backward(ends: Any, *args: Any, **options: Any) -> Any:
        if threading.get_ident() != thread or not options.get("accumulate_grad"):
            return engine(ends, *args, **options)
        *settings, inputs = args
        if leaves := inputs or _leaves_behind(ends):
            grads = engine(ends, *settings, leaves, allow_unreachable=True, accumulate_grad=False)
            for leaf, grad in zip(leaves, grads, strict=True):
                if grad is not None:
                    before.setdefault(leaf, leaf.grad)
                    leaf.grad = _accumulated(leaf, grad)
        return ()

    with _backward_patch, ExitStack() as undo:
        engine = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
        patches = {"_engine_run_backward": run_backward, "_is_checkpoint_valid": lambda: True}
        for name, patch in patches.items():
            undo.callback(setattr, torch.autograd, name, getattr(torch.autograd, name))
            setattr(torch.autograd, name, patch)
        # Or an accelerator's inner backward would start on another thread.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        # With `delay_all_reduce_named_params`, DDP hooks a parameter itself.
        for hooks in filter(None, (parameter._backward_hooks for parameter in parameters)):
            for key, hook in hooks.items():
                if isinstance(getattr(hook, "__self__", None), DistributedDataParallel):
                    undo.callback(hooks.__setitem__, key, hook)
                    hooks[key] = lambda grad: None
        try:
            yield
        finally:
            for leaf, grad in before.items():
                leaf.grad = grad


def _leaves_behind(ends: Iterable[Any]) -> tuple[Tensor, ...]:
    edges = (get_gradient_edge(end) if isinstance(end, Tensor) else end for end in ends)
    pending, seen = [edge.node for edge in edges], {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = node.variable if isinstance(node, _ACCUMULATOR) else None
            pending += [earlier for earlier, _ in node.next_functions]
    return tuple(leaf for leaf in seen.values() if leaf is not None)


def _accumulated(leaf: Tensor, grad: Tensor) -> Tensor:
    if leaf.grad is None:  # a reversible layer may write to its input's gradient
        return grad if isinstance(leaf, nn.Parameter) else grad.clone()
    return grad + leaf.grad if leaf.grad.is_sparse else leaf.grad + grad


def is_saved(module: nn.Module, name: str) -> bool:
    """Whether `name` is a parameter or a persistent buffer of `module`."""
    held = name in module._parameters or name in module._buffers
    return held and name not in module._non_persistent_buffers_set


def versions_of(state: Any) -> dict[str, Any]:
    """By path, the version numbers of the layers, which a state dict carries."""
    versions = getattr(state, "_metadata", None)
    if not isinstance(versions, dict):
        return {}
    # A load with `assign=True` leaves this mark, which would make the next load assign as well.
    return {
        path: {key: value for key, value in noted.items() if key != "assign_to_params_buffers"}
        for path, noted in versions.items()
        if isinstance(noted, dict)
    }


def with_versions(state: dict[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    versioned: Any = OrderedDict(state)
    versioned._metadata = versions
    return versioned  # type: ignore[no-any-return]


def without_wrapper_names(key: str) -> str:
    """A key less the segments that torch.compile and activation checkpointing add."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def hollow_tensor(cls: type[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A tensor of a class with `__torch_dispatch__`, on the CPU and without memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs a hook of this module, or code beyond torch.nn's."""
    readers = (type(module).load_state_dict, type(module)._load_from_state_dict)
    foreign = any(not reader.__module__.startswith("torch.nn.") for reader in readers)
    return bool(foreign or load_pre_hooks(module) or load_post_hooks(module))


#: The functions that a pickle of `torch.save` calls to make its tensors, by their dotted names.
TENSOR_MAKERS: dict[str, Callable[..., Any]] = {
    f"{function.__module__}.{function.__name__}": function
    for function in (
        torch._utils._rebuild_tensor,
        torch._utils._rebuild_tensor_v2,
        torch._utils._rebuild_tensor_v3,
        torch._utils._rebuild_qtensor,
        torch._utils._rebuild_sparse_tensor,
        torch._utils._rebuild_meta_tensor_no_storage,
        torch._utils._rebuild_device_tensor_from_cpu_tensor,
        torch.serialization._get_layout,
    )
}


#: By operator, the functions inside which it handles a checkpoint: those of torch's
#: `load_state_dict` and `load`, and timm's reader of NumPy archives.
_LOADERS = {
    torch.ops.aten.copy_.default: {"_load_from_state_dict", "load_pretrained"},
    torch.ops.aten.set_.source_Storage_storage_offset: {"_rebuild_tensor", "_rebuild_tensor_v3"},
}


def call_depth() -> int:
    """How many calls are open above the caller's."""
    return len(list(traceback.walk_stack(sys._getframe(2))))


def is_loading(op: Any, depth: int) -> bool:
    """Whether a checkpoint's loader is running `op`. The `depth` outermost calls do not count."""
    if op not in _LOADERS:
        return False
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return not _LOADERS[op].isdisjoint(names[: len(names) - depth])


_patching = threading.Lock()
#: By owner and name: the original function, and each wrapper with the thread that it is for.
_patches: dict[tuple[Any, str], tuple[Any, list[tuple[int, Callable[..., Any]]]]] = {}


@contextmanager
def patched(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the block, this thread's calls of `owner.name` go to `wrapper(original, ...)`.

    Other threads are not affected. Blocks may overlap in any order: the last restores the original.
    """
    entry = threading.get_ident(), wrapper
    with _patching:
        original, wrappers = _patches.setdefault((owner, name), (getattr(owner, name), []))

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            function = original
            for thread, wrap in tuple(wrappers):
                if thread == threading.get_ident():
                    function = functools.partial(wrap, function)
            return function(*args, **kwargs)

        wrappers.append(entry)
        setattr(owner, name, call)
    try:
        yield
    finally:
        with _patching:
            wrappers.remove(entry)
            if not wrappers:
                setattr(owner, name, _patches.pop((owner, name))[0])


#: The methods through which `.to()` converts a module's tensors, and DataParallel copies it.
CONVERT, REPLICATE = "_apply", "_replicate_for_data_parallel"

#: torch's own parametrizations, by the name of their class.
PARAMETRIZATIONS = {"_WeightNorm": "weight_norm", "_SpectralNorm": "spectral_norm"}
singular_vectors: Callable[[Any], tuple[Tensor, Tensor]] = attrgetter("_u", "_v")
pruned_name: Callable[[Any], str] = attrgetter("_tensor_name")


def set_padding_copy(conv: ConvBase, sides: list[int]) -> None:
    """Convolutions that pad with anything but zeros read this copy, last axis first."""
    conv._reversed_padding_repeated_twice = sides


def _raising_frame(error: BaseException, function: Any) -> FrameType | None:
    """The frame that raised `error`, if it is a call of `function`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1] if frames and frames[-1].f_code is function.__code__ else None


def lacked_forward(error: BaseException, module: nn.Module) -> bool:
    """Whether `error` is nn.Module's complaint that this very module defines no forward."""
    frame = _raising_frame(error, nn.Module.forward)
    return frame is not None and frame.f_locals["self"] is module


# What asks for a fake tensor's memory, or chokes on the symbol that stands for one of its numbers,
# raises no type of its own. An operator's declaration names symbols too, as in `SymInt[] size`.
_UNTYPED_WANT_OF_VALUES = re.compile(
    r"not supported for tensor subclasses|Cannot access data pointer|data is not allocated"
    r"|no fake impl|symbolic sizes|\A(?!.*Declaration:).*Sym(Int|Float|Bool)",
    re.DOTALL,
)


def lacked_values(error: BaseException) -> bool:
    """Whether code failed on fake tensors only because they have no values."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # imports SymPy

    typed = (
        GuardOnDataDependentSymNode,
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedFakeTensorException,
        fake_tensor.UnsupportedOperatorException,
    )
    if isinstance(error, typed) or _raising_frame(error, Tensor.__format__):
        return True
    untyped = type(error) in (RuntimeError, TypeError, AttributeError)
    return untyped and _UNTYPED_WANT_OF_VALUES.search(str(error)) is not None


# torch raises a plain RuntimeError for each of these, so only its text tells them apart.


def refused_saved_tensor_hooks(error: BaseException | None) -> bool:
    """Whether torch.func met the hooks of `saved_tensors_hooks`."""
    return isinstance(error, RuntimeError) and "saved tensor hooks" in str(error)


def forbade_other_unpicklers(message: str) -> bool:
    """Whether `torch.load` was held to `weights_only` by TORCH_FORCE_WEIGHTS_ONLY_LOAD."""
    return "explicit pickle_module" in message


def lacked_a_graph(error: BaseException | None) -> bool:
    """Whether a gradient was asked of a tensor that was computed without a graph."""
    return isinstance(error, RuntimeError) and "require grad" in str(error)


def overwrote_a_saved_tensor(error: BaseException | None) -> bool:
    """Whether a backward found that an in-place operation had changed a tensor that it needs."""
    return isinstance(error, RuntimeError) and "inplace" in str(error)


def meta_kernel_lacks_values(error: BaseException | None) -> bool:
    """Whether an operator failed on meta tensors for want of values, and not for their shapes."""
    worded = any(word in str(error).lower() for word in ("meta", "fake", "data-dependent"))
    return worded or isinstance(error, NotImplementedError)


def met_inference_tensor(error: BaseException) -> bool:
    """Whether autograd refused a tensor that was made in inference mode."""
    return isinstance(error, RuntimeError) and "inference tensor" in str(error).lower()


def label_generator(label: int) -> None:
    """Give the CPU's generator a state that no seed leads to, and keep its initial seed."""
    state = torch.get_rng_state()
    _first_words(state).copy_(torch.tensor([0, 0, 0, label], device="cpu"))
    torch.set_rng_state(state)


def label_or_state() -> int | Tensor:
    """The label that the CPU's generator has, or else its state."""
    state = torch.get_rng_state()
    *zeros, label = _first_words(state).tolist()
    return state if any(zeros) else label


def _first_words(state: Tensor) -> Tensor:
    """The twister's words start at byte 24, and each is stored in 64 bits."""
    return state[24:56].view(torch.int64)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `Module.to` does, with any function. FSDP follows it."""
    module._apply(convert)


def was_denied_memory(error: object) -> bool:
    """Whether the system refused to allocate or to map main memory. Also for a quoted error."""
    signs = "DefaultCPUAllocator", os.strerror(errno.ENOMEM)
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)

"""Letting the caller's code shard a model, and then writing the values of this rank's shards."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainprep._compat.shards import adjust_fsdp, refused_a_scalar
from trainprep._compat.torch import buffer_table, convert_tensors, parameter_table
from trainprep._protocol import Context, Finding, finding
from trainprep._recipe import Step
from trainprep.core._construct.deferred import MIN_BYTES, Deferred
from trainprep.core._construct.holding import SMALL, unread
from trainprep.core._construct.programs import Place, Program
from trainprep.core._construct.watcher import storage_of
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._shards import is_dtensor, local, region_of
from trainprep.core._threads import workers
from trainprep.core._trace.fake import needs_values, substitute
from trainprep.core._walk import Tree

#: In bytes.
_WORTH_A_WARNING = 1 << 20
#: More, as the masks and tables of a small model may well outweigh it.
_WORTH_A_WARNING_FOR_GOOD = 1 << 28


@contextmanager
def without_values(step: Step, context: Context) -> Iterator[None]:
    """Run a stage on a model that awaits its shards, and refuse it if it needs values."""
    key, deferred = f"stages.{step.name}", context.deferred
    if step.effect == "values" and not step.cls.handles_deferred:
        context.require_values(key, "the stage works on the weights' values")
    if deferred is None or not deferred.held:
        yield
        return
    deferred.key = key
    try:
        with unread(deferred):
            try:
                yield
            except RecipeError as error:
                if needs_values(error):
                    deferred.refuse("runs a forward that depends on the weights' values")
                raise
    except RecipeError as error:
        if step.effect != "check" or error is not deferred.refusal:
            raise
        raise too_early(step) from None


def too_early(check: Step) -> RecipeError:
    text = "needs the weights' values, which a sharded model gets after its last change."
    hint = f"Put the stages that change the model first, with `before: {check.name}`."
    return RecipeError(problem(f"stages.{check.name}", text, hint))


def refuse_lazy(tree: Tree) -> None:
    nodes = (node for node in tree.parameters if node.registered and not node.dropped)
    if lazy := [node.path for node in nodes if nn.parameter.is_lazy(node.value)]:
        text = f"lazy layers cannot be sharded, as their sizes are not known: {listing(lazy)}."
        raise RecipeError(problem("model", text, "Give these layers their input sizes."))


class _Pending(NamedTuple):
    program: Program
    place: Place
    size: int


class _Weight(NamedTuple):
    """A parameter as it was before sharding, which puts other objects in its place."""

    path: str
    shape: torch.Size
    #: The layers that hold it, with its name in each.
    holders: list[tuple[nn.Module, str]]
    attributes: dict[str, Any]
    #: None if the caller's code gets the values, and shards them itself.
    values: _Pending | Tensor | None

    def now(self) -> list[Tensor]:
        found = (parameter_table(layer).get(name) for layer, name in self.holders)
        return list({id(each): each for each in found if each is not None}.values())


class Sharding:
    """Make it, shard the model inside `explained`, and then call `finish`.

    Meanwhile a model whose fills are held has its parameters on the meta device.
    """

    def __init__(self, model: nn.Module, context: Context) -> None:
        self._model, self._context = model, context
        if not context.awaits_shards:
            context.settle()
        deferred, tree = context.deferred, Tree(model)
        nodes = [node for node in tree.parameters if node.registered and not node.dropped]
        refuse_lazy(tree)
        self._scalars = [node.path for node in nodes if not node.value.ndim]
        self._strided = [node.path for node in nodes if not node.value.is_contiguous()]
        self._weights = [
            _Weight(
                node.path,
                node.value.shape,
                [(layer.value, name) for layer, name in node.links],
                dict(vars(node.value)),
                _values(node.value, deferred),
            )
            for node in nodes
        ]
        #: By path, the bytes of the weights that could not wait for their values.
        self._whole = {
            node.path: node.value.nbytes
            for node in nodes
            if deferred and (held := storage_of(node.value)) is not None
            if held.nbytes() >= MIN_BYTES and not deferred.awaits_values(held)
        }
        self._bytes = sum(node.value.nbytes for node in nodes) if deferred else 0
        #: Likewise the large tensors that are no parameters, which stay whole.
        self._others = {
            node.path: node.value.nbytes
            for node in tree.tensors
            if deferred and not (node.dropped or (node.kind == "parameter" and node.registered))
            if storage_of(node.value) is not None and not node.value.is_meta
            if node.value.nbytes > SMALL
        }
        index = {id(node.value): at for at, node in enumerate(nodes)}
        groups = context.optimizer.param_groups if context.optimizer else []
        self._groups = [(g["params"], [index.get(id(p)) for p in g["params"]]) for g in groups]
        if context.optimizer is not None and any(context.optimizer.state.values()):
            text = "it has state already, which is for whole tensors and cannot follow the shards."
            hint = "Make the optimizer after `prepare`, from the sharded model's parameters."
            raise RecipeError(problem("optimizer", text, hint))
        #: The function may lose their values, as with `to_empty`.
        self._buffers: list[tuple[nn.Module, str, str, Tensor]] = []
        if deferred is None:
            for path in self._strided:
                tree[path].value.data = tree[path].value.data.contiguous()
            return
        # A tensor subclass, such as a quantised weight, stays as it is.
        plain = [node.value for node in nodes if storage_of(node.value) is not None]
        substitute(tree, {id(tensor): _empty(tensor, "meta") for tensor in plain})
        for node in (node for node in tree.tensors if id(node.value) not in index):
            deferred.resolve(node.value)
            if node.kind == "buffer" and not node.dropped:
                values = node.value.detach()
                self._buffers += [
                    (each.value, name, node.path, values) for each, name in node.links
                ]
        for tensor in plain:
            deferred.discard(tensor.untyped_storage())
        _fill_the_rest(deferred)
        context.deferred = None

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not refused_a_scalar(error):
                raise
            text = f"`fully_shard` takes no parameter without axes: {listing(self._scalars)}."
            hint = "Give each the shape [1], or pass them to `fully_shard` as `ignored_params`."
            raise RecipeError(problem("shard", text, hint)) from error

    def finish(self, device: torch.device | None, values: bool) -> dict[str, Any]:
        """Allocate and write this rank's shards. Returns what to add to build's record."""
        findings = self._own_values()
        self._refuse_new_ties()
        self._allocate(device)
        adjust_fsdp(self._model)
        shards = []
        for weight in self._weights:
            for tensor in weight.now():
                for name, value in weight.attributes.items():
                    vars(tensor).setdefault(name, value)
                if values and weight.values is not None and not tensor.is_meta:
                    shards.append(_Shard(weight.path, weight.values, tensor))
        for layer, name, path, old in self._buffers:
            new = buffer_table(layer).get(name)
            if (
                new is not None
                and new.shape == old.shape
                and storage_of(new) is not storage_of(old)
            ):
                shards.append(_Shard(path, old, new))
        _write(shards, self._context)
        drawn_whole = [shard.path for shard in shards if shard.is_drawn_whole]
        for parameters, indices in self._groups:
            pairs = zip(parameters, indices, strict=True)
            found = ([old] if at is None else self._weights[at].now() for old, at in pairs)
            parameters[:] = [new for each in found for new in each]
        findings += [*self._unsharded(), *self._held_whole(), *self._stay_whole()]
        findings += self._split_ties()
        return {"summary": self._summary(drawn_whole), "findings": findings}

    def _refuse_new_ties(self) -> None:
        paths: dict[int, list[str]] = {}
        for weight in self._weights:
            for tensor in weight.now() if weight.values is not None else ():
                paths.setdefault(id(tensor), []).append(weight.path)
        if tied := [each for each in paths.values() if len(each) > 1]:
            text = f"sharding has tied {listing(tied[0])}, which were to get different values."
            raise RecipeError(problem("shard", text, "Tie them in the model's constructor."))

    def _own_values(self) -> list[Finding]:
        waiting = (weight for weight in self._weights if weight.values is not None)
        if not (paths := [w.path for w in waiting if not all(t.is_meta for t in w.now())]):
            return []
        message = (
            f"the code that shards gave memory to {listing(paths, 3)}, as `to_empty` does. What it "
            "wrote there is replaced by the values of the constructor and the stages. Leave that "
            "out, and run an initialisation of your own before anything is sharded."
        )
        return [finding("overwritten", "warning", paths[0], message)]

    def _allocate(self, device: torch.device | None) -> None:
        tree = Tree(self._model)
        if device is None:
            meshes = (node.value.device_mesh for node in tree.parameters if is_dtensor(node.value))
            device = torch.device(next((mesh.device_type for mesh in meshes), "cpu"))
        known = {id(t) for w in self._weights for t in w.now() if t.shape == w.shape}
        empty = [node for node in tree.tensors if node.registered and node.value.is_meta]
        if unknown := [node.path for node in empty if id(node.value) not in known]:
            text = f"sharding made new tensors, for which there are no values: {listing(unknown)}."
            hint = "Add and replace layers in stages, which run before it."
            raise RecipeError(problem("shard", text, hint))
        # Converting these layer by layer would untie them.
        plain = (node.value for node in empty if not is_dtensor(node.value))
        substitute(tree, {id(tensor): _empty(tensor, device) for tensor in plain})
        if empty or any(node.value.device.type != device.type for node in tree.tensors):
            # `to_empty` would wipe the buffers.
            convert_tensors(self._model, lambda tensor: _placed(tensor, device))

    def _summary(self, drawn_whole: list[str]) -> list[str]:
        count = sum(any(map(is_dtensor, weight.now())) for weight in self._weights)
        lines = [f"sharded {count} of {counted(len(self._weights), 'parameter')}"]
        for text, paths in (
            ("drawn whole and then cut, one at a time", list(dict.fromkeys(drawn_whole))),
            ("whole on every rank until then", list(self._whole)),
            ("whole on every rank, as they are no parameters", list(self._others)),
            ("made contiguous, as sharding needs", self._strided),
        ):
            lines += [f"{text}: {listing(paths, 3)}"] if paths else []
        return lines

    def _unsharded(self) -> list[Finding]:
        if not self._weights or any(is_dtensor(t) for w in self._weights for t in w.now()):
            return []
        message = (
            "no parameter was sharded, so every rank holds the whole model. The function must "
            "shard the model that it is given in place, as `fully_shard` does."
        )
        return [finding("not_sharded", "warning", "", message)]

    def _held_whole(self) -> list[Finding]:
        held, paths = sum(self._whole.values()), list(self._whole)
        if held <= max(self._bytes / 2, _WORTH_A_WARNING):
            return []
        message = (
            f"every rank held {held / self._bytes:.0%} of the weights whole before sharding: "
            f"{listing(paths, 3)}. Their values could not wait, as when they come from NumPy, a "
            "generator of their own or a file that the constructor reads. Draw them with an `init` "
            "stage, or load them with `stages.build.weights`."
        )
        return [finding("held_whole", "warning", paths[0], message, paths=paths)]

    def _stay_whole(self) -> list[Finding]:
        held, paths = sum(self._others.values()), list(self._others)
        if held <= max(self._bytes / 2, _WORTH_A_WARNING_FOR_GOOD):
            return []
        message = (
            f"every rank keeps {held >> 20:,} MiB whole, beside its share of {self._bytes >> 20:,} "
            f"MiB: {listing(paths, 3)}. Only registered parameters are sharded. Make these frozen "
            "parameters, or use torch.nn.utils.parametrizations for a weight that a hook computes."
        )
        return [finding("held_whole", "warning", paths[0], message, paths=paths)]

    def _split_ties(self) -> list[Finding]:
        if not (paths := [weight.path for weight in self._weights if len(weight.now()) > 1]):
            return []
        message = (
            f"sharding has untied {listing(paths, 3)}: the copies start equal, and will train "
            "apart. Give the layers that share a weight to one call, as in "
            "`fully_shard([embedding, head])`, or tie them again after `parallelize_module`."
        )
        return [finding("untied", "warning", paths[0], message, paths=paths)]


def _fill_the_rest(deferred: Deferred) -> None:
    """What the model keeps inside objects of its own, or in a cache."""
    if deferred.pending():
        gc.collect()  # layers that stages have replaced
    deferred.held = False
    deferred.flush()


def _values(tensor: Tensor, deferred: Deferred | None) -> _Pending | Tensor | None:
    if deferred is None or (storage := storage_of(tensor)) is None:
        return None
    if (program := deferred.program_of(storage)) is None:
        return tensor.detach()
    return _Pending(program, Place.of(tensor), storage.nbytes())


def _empty(like: Tensor, device: torch.device | str) -> Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device=device)
    return nn.Parameter(values, like.requires_grad)


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_meta:
        return torch.empty_like(tensor, device=device)
    return tensor if is_dtensor(tensor) else tensor.to(device)


class _Shard:
    """This rank's part of a parameter, and where its values come from."""

    def __init__(self, path: str, values: _Pending | Tensor, tensor: Tensor) -> None:
        self.path, self._values, self.tensor = path, values, local(tensor)
        try:
            self._region = region_of(tensor)
        except ValueError as error:
            raise RecipeError(problem("shard", f"{path}: {error}.")) from None
        pending = values if isinstance(values, _Pending) else None
        self._parts = None if pending is None else pending.program.in_parts(pending.place)
        self.is_drawn_whole = pending is not None and self._parts is None
        self.is_thread_safe = self._parts is not None and self._parts.thread_safe

    @torch.inference_mode()  # the only mode in which any tensor may be written
    def write(self) -> None:
        values, shard = self._values, self.tensor
        if not shard.numel():
            return
        if isinstance(values, Tensor):
            shard.copy_(values[self._region])
        elif self._parts is None:
            shard.copy_(values.place.on(values.program.on_scratch(values.size))[self._region])
        elif shard.is_cpu and shard.dtype == values.place.dtype:
            self._parts.part(shard, self._region)
        else:
            out = torch.empty(shard.shape, dtype=values.place.dtype, device="cpu")
            self._parts.part(out, self._region)
            shard.copy_(out)


def _write(shards: list[_Shard], context: Context) -> None:
    for shard in context.progress([s for s in shards if not s.is_thread_safe], "shards"):
        shard.write()
    # The largest first, so that the threads end together.
    rest = sorted((s for s in shards if s.is_thread_safe), key=lambda s: -s.tensor.numel())
    devices = {shard.tensor.device for shard in rest if shard.tensor.is_cuda}
    for device in devices:  # the threads copy on their own streams
        torch.cuda.synchronize(device)
    with workers(shard.tensor for shard in rest) as pool:
        for future in context.progress([pool.submit(shard.write) for shard in rest], "shards"):
            future.result()
    for device in devices:
        torch.cuda.synchronize(device)

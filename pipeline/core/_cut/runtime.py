"""The forward of a cut model. Pickled models hold these classes, under these names."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from trainprep._compat.torch import forward_hooks, without_dynamo
from trainprep.core._cut import arguments
from trainprep.core._cut.frame import CutState, Finished, Frame, current, feed_again
from trainprep.core._cut.placeholder import (
    CutError,
    ValueNeeded,
    placeholder_like,
    placeholder_of,
    running,
)
from trainprep.core._cut.shapes import contiguous
from trainprep.core._cut.spec import Feed
from trainprep.core._errors import problem
from trainprep.core._forwards import WrappedForward, wrappers
from trainprep.core._values import map_tensors, tensors_in
from trainprep.core._walk import Node, Tree, unwrap


class CutForward(CutState):
    """Runs the model's own forward: injects the feeds, takes the fetches, stops after the last."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.arm()
        feeds: dict[str, Any] = {}
        if self.feeds:
            feeds, args, kwargs = self._split(args, kwargs)
        args, kwargs = self._with_placeholders(args, kwargs, feeds)
        if released := {name: None for name, needed in self.earlier.items() if not needed}:
            kwargs = {**kwargs, "feed": {**kwargs.get("feed", {}), **released}}
        frame = Frame(self, feeds, (args, kwargs))
        output = None
        running.frame = frame
        try:
            output = self.run_inner(*args, **kwargs)
        except Finished:
            if frame.awaited or not frame.stops:  # a cut around this one has all it wants
                raise
        except ValueNeeded:
            if not self.fetches or frame.missing():  # else it waited in vain for a `keep`
                raise
        finally:
            running.frame = frame.outer
        return frame.result(output)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.call is None:
            return super().__wrapped__

        def forward() -> None: ...

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = dict.fromkeys(arguments.argument_name(spec["name"]) for spec in self.feeds)
        parameters = [inspect.Parameter(name, kind) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        return forward

    def arm(self) -> None:
        """Hook the modules at the cut's paths. They may have been swapped, or hooked by others."""
        if (earlier := next(wrappers(self.inner, CutForward), None)) is not None:
            earlier.arm()
        for spec in self.feeds:
            _hook(self._module_at(spec["path"]), FeedHook, self, spec["path"])
        paths = [spec["path"] for spec in self.fetches]
        for path in paths + [stop[0] for stops in self.stops.values() for stop in stops]:
            module = self._module_at(path)
            hooks = forward_hooks(module)
            ours = [key for key, hook in list(hooks.items()) if isinstance(hook, FetchHook)]
            # A fetch may end the forward: it comes after other hooks, and after later cuts' too.
            added = _hook(module, FetchHook, self, path)
            if added or not isinstance(next(reversed(hooks.values())), FetchHook):
                for key in ours:
                    hooks.move_to_end(key)

    def follow(self, moved: Mapping[str, str]) -> None:
        """Bring the cut's paths up to date. Its hooks tell where their modules have gone."""
        tree = Tree(self.module, tensors=False)
        hooked = list(self._hooked(tree))
        new_path = partial(_new_path, tree, {path: node.path for node, _, path in hooked}, moved)
        self.fetches = [{**spec, "path": new_path(spec["path"])} for spec in self.fetches]
        self.feeds = [{**spec, "path": new_path(spec["path"])} for spec in self.feeds]
        self.stops = {
            mode: [[new_path(path), call] for path, call in stops]
            for mode, stops in self.stops.items()
        }
        for node, key, path in hooked:
            if node.path != path or new_path(path) != path:
                del forward_hooks(node.value)[key]

    def _hooked(self, tree: Tree) -> Iterator[tuple[Node, Any, str]]:
        """Each module with a hook of this cut, the hook's key, and the path that it stands for."""
        for node in tree.modules:
            for key, hook in forward_hooks(node.value).items():
                if isinstance(hook, _Hook) and hook.cut is self:
                    yield node, key, hook.path

    def _module_at(self, path: str) -> nn.Module:
        try:
            return unwrap(self.module.get_submodule(path))
        except AttributeError:
            tree = Tree(self.module, tensors=False)
        moved = (node for node, _, hooked_at in self._hooked(tree) if hooked_at == path)
        if node := tree.get(path) or next(moved, None):
            return node.value  # type: ignore[no-any-return]
        text = f"the cut {self.name!r} is at {path!r}, which is gone."
        hint = "A stage that puts a new layer at another path lists that in `renames`."
        raise CutError(problem("", text, hint))

    def _split(self, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
        names = [spec["name"] for spec in self.feeds]
        if self.call is not None:
            feeds = arguments.feeds_only(args, kwargs, names)
            firsts = [_feature(spec, feeds[spec["name"]]) for spec in self.feeds]
            call = arguments.stand_in_call(self.call, firsts)
            return feeds, call["args"], call["kwargs"]
        usage = f"Call it as model(..., feed={{{', '.join(f'{name!r}: ...' for name in names)}}})."
        given = arguments.checked_feeds(kwargs.pop("feed", None), names, list(self.earlier), usage)
        if passed_on := {name: given[name] for name in self.earlier if name in given}:
            kwargs["feed"] = passed_on
        return {name: given[name] for name in names}, args, kwargs

    def _with_placeholders(self, args: Any, kwargs: dict[str, Any], feeds: dict[str, Any]) -> Any:
        """The arguments, with placeholders for those that come without values."""
        if not self.overwritten and not any(t.is_meta for t in tensors_in((args, kwargs))):
            return args, kwargs
        held = [*tensors_in(feeds), *self.module.parameters(), *self.module.buffers()]
        device = held[0].device if held else torch.device("cpu")
        if device.type == "meta":
            return args, kwargs

        def converted(name: str, value: Any) -> Any:
            origin = f"the input {name!r}, which came without any"
            always = name in self.overwritten
            return map_tensors(
                lambda t: placeholder_like(t, origin, device) if always or t.is_meta else t, value
            )

        names = arguments.positional_names(super().__wrapped__, len(args))
        return list(map(converted, names, args)), {k: converted(k, v) for k, v in kwargs.items()}


def _new_path(tree: Tree, found: dict[str, str], moved: Mapping[str, str], old: str) -> str:
    """Where the value at `old` is made. A wrapper in a layer's place makes it for the layer."""
    stems = sorted(stem for stem in moved if f"{old}.".startswith(f"{stem}."))
    new = found.get(old, moved[stems[-1]] + old.removeprefix(stems[-1]) if stems else old)
    if new.startswith(f"{old}.") and stems in ([], [old]):
        wrapper = tree.get(old)
        if wrapper is not None and type(wrapper.value).forward is not nn.Module.forward:
            return old
    return new


def _feature(spec: Feed, value: Any) -> Tensor:
    """The first tensor of a `feed_only` argument, if it can be the value that it stands for."""
    tensors = tensors_in(value)
    if tensors and arguments.fits(tensors[0].shape, spec["sizes"]):
        return tensors[0]
    got = f"the shape {list(tensors[0].shape)}" if tensors else f"a {type(value).__name__}"
    sizes = ", ".join("any" if size is None else str(size) for size in spec["sizes"])
    text = f"the feed {spec['name']!r} should have the shape [{sizes}], and got {got}."
    raise CutError(problem("", text, "With `feed_only` the model takes features, not its inputs."))


class _Hook:
    def __init__(self, cut: CutForward, path: str) -> None:
        self.cut, self.path = cut, path


class FeedHook(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        frame = current(self.cut)
        if frame is None:
            return feed_again(self.cut, self.path, output)
        return frame.feed(self.path, output)


class FetchHook(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if (frame := current(self.cut)) is not None:
            frame.watch(self.path, output)


class HookedForward(WrappedForward):
    """Changes nothing. Dynamo checks for an instance's own forward, but not for new hooks, and
    would otherwise reuse code that it compiled for a module of this class without ours."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_inner(*args, **kwargs)


class SkippedForward(WrappedForward):
    """Stands in for a dropped module whose code reads values, such as a router of experts.

    `outputs` outlines what it returns. A number is the tensor argument that an output is shaped
    like, and "fed" is an output that a feed will replace. Unless `always`, the module's code gets
    its turn first: it read no values while recording, but it may, as some do in half precision.
    """

    def __init__(self, module: nn.Module, outputs: Any, origin: str, always: bool) -> None:
        super().__init__(module)
        self.outputs, self.origin, self.always = outputs, origin, always

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    @without_dynamo  # or Dynamo gives up on code that the kept blocks share
    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.always:
            try:
                return self.run_inner(*args, **kwargs)
            except ValueNeeded:
                pass
        return self._built(self.outputs, tensors_in((args, kwargs)))

    def _built(self, outline: Any, given: list[Tensor]) -> Any:
        if isinstance(outline, list):
            return tuple(self._built(item, given) for item in outline)
        if outline == "fed":
            like = next((t for t in given if t.is_floating_point()), torch.empty(()))
            return placeholder_of(contiguous((), like.dtype), given[0].device, self.origin)
        return None if outline is None else placeholder_like(given[outline], self.origin)


def add_hook(hooks: dict[Any, Any], hook: object) -> None:
    """Add to a module's table of hooks. torch's own keys start again in each new process."""
    hooks[next(key for number in count() if (key := f"trainprep {number}") not in hooks)] = hook


def _hook(module: nn.Module, kind: type[_Hook], cut: CutForward, path: str) -> bool:
    """Add a hook of this kind, and say whether it was missing."""
    hooks = forward_hooks(module)
    if any(type(h) is kind and h.cut is cut and h.path == path for h in list(hooks.values())):
        return False
    add_hook(hooks, kind(cut, path))
    if "forward" not in vars(module):
        vars(module)["forward"] = HookedForward(module)
    return True


def cuts_of(module: nn.Module) -> Iterator[CutForward]:
    """The cuts made on this very module, the latest first."""
    return wrappers(vars(module).get("forward"), CutForward)


def open_feeds(module: nn.Module) -> list[Feed]:
    """The feeds that a call of `module` must give as `feed`."""
    feeds: list[Feed] = []
    for cut in reversed(list(cuts_of(module))):
        earlier = [spec for spec in feeds if cut.earlier.get(spec["name"], True)]
        feeds = earlier + cut.feeds if cut.call is None else []
    return feeds


def refuse_replicas() -> NoReturn:
    text = "nn.DataParallel cannot replicate a cut model."
    raise CutError(problem("", text, "Use DistributedDataParallel."))

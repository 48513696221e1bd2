"""`mode=inspect`: a model as rules see it."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from rich.text import Text
from torch import nn

from trainprep._protocol import Rule
from trainprep._report.terminal import console, line
from trainprep._run.runner import Run
from trainprep.core import Listener, ModuleCall, tensors_in, trace
from trainprep.core._errors import TrainprepError, counted, listing
from trainprep.core._families import families_of
from trainprep.core._trace.fake import fake_forward, needs_values
from trainprep.core._walk import Node, Tree

#: By a module's path, the shapes of each call's outputs. A size that depends on values is None.
Calls = dict[str, list[list[list[int | None]]]]


def show_model(run: Run) -> None:
    assert run.model is not None
    tree, out = Tree(run.model), console()
    shown = _selected(tree, run.recipe.settings.inspect or Rule())
    calls, note = _calls(run, run.model)
    for text in _Listing(tree, shown, calls).lines():
        out.print(text)
    layers = sum(node.kind == "module" for node in shown)
    values = sum(_size(node) for node in tree.parameters if node in shown)
    out.print(line(f"{counted(layers, 'module')}, {counted(values, 'parameter')}. ", (note, "dim")))


def _selected(tree: Tree, rule: Rule) -> set[Node]:
    if rule.param:
        sites = rule.tensors(tree, "inspect")
        return {node for site in sites for node in (site.tensor, site.layer)}
    layers = set(rule.layers(tree, "inspect"))
    return layers | {n for n in tree.tensors if any(owner in layers for owner, _ in n.links)}


class _OutputShapes(Listener):
    """Notes the values that a cut can name: the outputs of the Python modules inside the model."""

    def __init__(self) -> None:
        self.calls: Calls = {}

    def leave_module(self, call: ModuleCall) -> None:
        if call.returned and call.path and not isinstance(call.module, torch.jit.ScriptModule):
            sizes = [tensor.shape for tensor in tensors_in(call.output)]
            shapes = [[size if type(size) is int else None for size in each] for each in sizes]
            self.calls.setdefault(call.path, []).append(shapes)


def _calls(run: Run, model: nn.Module) -> tuple[Calls | None, str]:
    """Each module's calls, where they can be known, and a sentence on reading them."""
    if not run.context.has_batches:
        return None, "Add `inputs` to see the values that a cut can name."
    batch, shapes = run.context.example(model, "inspect"), _OutputShapes()
    try:
        with fake_forward(model) as fake, trace(model, shapes), torch.no_grad():
            batch.map(fake).run(model)
    except TrainprepError as error:
        if needs_values(error):
            return None, "The values that a cut can name are unknown: the forward needs real data."
        return None, f"The values that a cut can name are unknown.\n{error}"
    return shapes.calls, "After ->: the value a cut can name there."


def _size(node: Node) -> int:
    return 0 if nn.parameter.is_lazy(node.value) else int(node.value.numel())


class _Listing:
    """The shown modules as an indented list, in which equal numbered neighbours share a line."""

    def __init__(self, tree: Tree, shown: set[Node], calls: Calls | None) -> None:
        self.tree, self.shown, self.calls = tree, shown, calls
        self.tensors: dict[Node, list[tuple[str, Node]]] = {}
        for tensor in tree.tensors:
            for owner, name in tensor.links if tensor in shown else ():
                self.tensors.setdefault(owner, []).append((name, tensor))
        # Equal numbers mean equal structure, all the way down; 0 means nothing to show.
        self.forms: dict[Node, int] = {}
        known: dict[object, int] = {None: 0}
        for node in tree.ordered("post"):
            if node.kind == "module":
                below = tuple((child.name, self.forms[child]) for child in self._blocks(node))
                own = self._description(node).plain if node in shown else ""
                self.forms[node] = known.setdefault(
                    (own, below) if own or below else None, len(known)
                )

    def _blocks(self, node: Node) -> list[Node]:
        return [child for child in self.tree.children(node) if self.forms.get(child)]

    def lines(self) -> Iterator[Text]:
        pending = [([self.tree.root], 0)]
        while pending:
            alike, depth = pending.pop()
            node, indent = alike[0], "  " * depth
            name = node.path or "(root)"
            if len(alike) > 1:
                name = f"{name} .. {alike[-1].name} (x{len(alike)})"
            if node in self.shown:
                yield line(indent, (name, "bold")) + self._description(node)
            elif len(alike) > 1:
                yield line(indent, (name, "dim"))
            depth += node in self.shown or len(alike) > 1
            runs = [list(run) for _, run in groupby(self._blocks(node), self._fold_key)]
            pending.extend((run, depth) for run in reversed(runs))

    def _fold_key(self, node: Node) -> object:
        """Only numbered neighbours fold: the names of others, such as q_proj, are needed."""
        stem = node.name.rstrip("0123456789")
        return (stem, self.forms[node]) if stem != node.name else node

    def _description(self, node: Node) -> Text:
        parts: list[str | tuple[str, str]] = ["  ", type(node.value).__name__]
        if families := families_of(node.value):
            parts.append((f" [{', '.join(families)}]", "cyan"))
        if not node.registered:
            parts.append((" unregistered", "yellow"))
        if len(node.links) > 1:
            parts.append((f" shared as {listing(node.aliases[1:], 3)}", "magenta"))
        for name, tensor in self.tensors.get(node, []):
            shape = "lazy" if nn.parameter.is_lazy(tensor.value) else _shape(tensor.value.shape)
            parts.append((f"  {name}{shape}", "" if tensor.kind == "parameter" else "dim"))
            if len(tensor.links) > 1:
                parts.append((f" tied: {listing(tensor.aliases, 3)}", "magenta"))
        if self.calls is not None:
            parts.append((_values(node, self.calls.get(node.path, [])), "green"))
        return line(*parts)


def _shape(sizes: Any) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _values(node: Node, calls: list[Any]) -> str:
    outputs = [listing(map(_shape, call), 2) or "no tensor" for call in calls]
    if len(calls) > 1:
        outputs = [f"{node.name}:{index} {output}" for index, output in enumerate(outputs)]
    return f"  -> {listing(outputs, 4)}" if outputs else ""

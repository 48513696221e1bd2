"""Warnings about a model that will not train as its owner expects."""

from trainprep._protocol import Finding, finding
from trainprep.core._errors import counted, listing
from trainprep.core._modes import is_pinned
from trainprep.core._walk import Node, Tree


def unregistered_layers(tree: Tree) -> list[Finding]:
    """One warning for each plain container that hides parameters from the optimizer."""
    holders: dict[tuple[Node | None, str], dict[Node, None]] = {}
    for node in tree.tensors:
        if node.kind == "parameter" and not node.registered:
            top = [each for each in (node, *node.ancestors()) if not each.registered][-1]
            holders.setdefault((top.owner, top.name.partition(".")[0]), {})[top] = None
    found = []
    for tops in holders.values():
        paths = [top.path for top in tops]
        message = (
            f"{listing(paths)} will not train: PyTorch does not register what a plain list, tuple "
            "or dict holds, so optimizers, `.to()` and `state_dict` miss it. Use nn.ModuleList, "
            "nn.ModuleDict or nn.ParameterList."
        )
        found.append(finding("unregistered", "warning", paths[0], message, paths=paths))
    return found


def modes_kept(tree: Tree) -> list[Finding]:
    """A warning if a handed-in model has layers in eval mode that no rule has frozen."""
    in_eval = {
        node: None
        for node in tree.modules
        if node.registered and not (node.value.training or node.dropped or is_pinned(node.value))
    }
    paths = [node.path for node in in_eval if node.owner not in in_eval]
    if not paths:
        return []
    where = listing(path or "the model" for path in paths)
    message = (
        f"{where} came in eval mode ({counted(len(in_eval), 'layer')}), and will train that way: "
        "no dropout, no new BatchNorm statistics. A handed-in model keeps its modes, so call "
        "`model.train()` first unless this is meant, as for a teacher."
    )
    return [finding("eval_mode", "warning", paths[0], message, paths=paths)]

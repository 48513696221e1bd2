"""Weights that do a family's work in layers which a selector of that family does not take."""

import re
from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from trainprep.core._errors import counted, listing
from trainprep.core._families import in_family
from trainprep.core._layers.fans import applied_as, stacks_experts
from trainprep.core._select import Selector, Site, select_tensors
from trainprep.core._walk import Tree

WEIGHT_FAMILIES = ("linear", "conv", "deconv", "embedding")
WEIGHT_NAME = re.compile(r"(^|_)weight($|_)")
#: Tokens, tables of positions and their like.
OTHER_NAME = re.compile(r"token|pos|emb|table|bias|scale|gamma|beta|quer|latent|log", re.IGNORECASE)


def passed_over(tree: Tree, selector: Selector) -> list[Site]:
    """What the selector's other keys allow, judged by the names and by the layers' code."""
    families = [family for family in WEIGHT_FAMILIES if family in selector.type]
    if not families:
        return []
    selector = replace(selector, optional=True)
    taken = {site.tensor for site in select_tensors(tree, selector, blocks=True)}
    allowed = select_tensors(tree, replace(selector, type=()))
    return [site for site in allowed if site.tensor not in taken and _used_as(site) in families]


def _used_as(site: Site) -> str | None:
    layer, tensor = site.layer.value, site.tensor.value
    if site.tensor.kind != "parameter" or site.dropped or nn.parameter.is_lazy(tensor):
        return None
    if sum(size > 1 for size in tensor.shape) < 2:
        return None
    if any(in_family(layer, family) for family in (*WEIGHT_FAMILIES, "norm", "rnn")):
        return None
    if isinstance(layer, nn.MultiheadAttention):
        return "linear"
    # The code of a block also multiplies what its sublayers return.
    has_only_weights = stacks_experts(layer) or not any(True for _ in layer.children())
    if WEIGHT_NAME.search(site.name) or (has_only_weights and not OTHER_NAME.search(site.name)):
        return applied_as(layer)
    return None


def described(sites: Iterable[Site]) -> tuple[str, str]:
    """What a warning says of the weights, and the keys of a selector that takes them."""
    sites = list(sites)
    paths = dict.fromkeys(site.path for site in sites)
    types = ", ".join(dict.fromkeys(type(site.layer.value).__name__ for site in sites))
    names = ", ".join(dict.fromkeys(site.name for site in sites))
    text = (
        f"passes over {counted(len(paths), 'weight')} that other layers apply as its family does: "
        f"{listing(paths)}"
    )
    return text, f"type: [{types}], param: [{names}]"

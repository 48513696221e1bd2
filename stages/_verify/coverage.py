"""What the checks could not see."""

from collections.abc import Iterator

from trainprep.core._adapters import plain_paths
from trainprep.core._errors import counted, listing
from trainprep.core._walk import Node
from trainprep.stages._verify.chance import is_left_out_by_chance
from trainprep.stages._verify.findings import Fault, Tier
from trainprep.stages._verify.survey import Survey


def unobserved_layers(survey: Survey) -> list[Node]:
    """The layers whose output was never seen. Containers have none to see."""
    return [
        layer.node
        for layer in survey.layers.values()
        if layer.leaf
        and layer.node not in survey.calls_of
        and type(layer.node.value).__module__ != "torch.nn.modules.container"
    ]


def check(survey: Survey) -> Iterator[Fault]:
    # Models keep many a spare Dropout or Identity, which would drown the layers that matter.
    holders = [[layer for layer, _ in tensor.links] for tensor in survey.tree.parameters]
    weighted = {
        each for tied in holders if survey.calls_of.keys().isdisjoint(tied) for each in tied
    }
    plain = plain_paths(survey.tree)  # a wrapper of PEFT's may compute in its layer's stead
    seen = {plain.get(node, node.path) for node in survey.calls_of}
    unseen = (n for n in unobserved_layers(survey) if n in weighted and plain.get(n) not in seen)
    paths = [node.path for node in unseen if not is_left_out_by_chance(survey, node)]
    ended_early = survey.origin is not None and survey.tree.root not in survey.calls_of
    if paths and not ended_early:
        text = f"{counted(len(paths), 'layer')} with weights went unobserved: {listing(paths, 3)}"
        cause = "a parent reads the weights without calling the layer, as attention does with "
        cause += "out_proj, or these batches took another branch"
        node, more = survey.tree[paths[0]], {"paths": paths}
        yield Fault("unobserved", Tier.COVERAGE, node, 0, text, cause, len(paths), 0, more=more)
    if survey.constant_input:
        text = "every input holds a single value, so the signal and dead units cannot be judged"
        cause = "an example batch of zeros or ones; give random or real inputs"
        yield Fault("constant_input", Tier.COVERAGE, survey.tree.root, 0, text, cause)

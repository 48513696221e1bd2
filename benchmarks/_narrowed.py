"""Whether a narrowed model is right, judged without the stage's own check.

The reference is the original with zeros in every dropped slice. A layer that takes statistics over
channels is not the same with zeros as without them, so there the narrowed one stands in.
"""

import copy
import re

import torch
from torch import nn

import trainprep
from benchmarks._subject import tensors

ALL_UNITS = ["inner", "heads", "stream"]
_TAKES_STATISTICS = re.compile(
    r"(?<!Batch)Norm(?!Act)|(Group|Layer)NormAct|GRN|StdConv|Parametrized"
)


class Whole(Exception):
    """The model did not shrink."""


class Wrong(Exception):
    """The model shrank, and computes something else than it should."""


def unblinded(model):
    """A copy without the constant gains and biases of a new model, behind which a fault hides."""
    model, generator = copy.deepcopy(model).eval(), torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.data = tensor.data + noise * (0.1 if tensor.squeeze().ndim == 1 else 0.02)
    return model


def results(model, batch):
    """Without the hidden states beside logits, which get narrower."""
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)  # hooks cannot look into its nested tensors
    try:
        with torch.no_grad():
            output = model(**copy.deepcopy(batch))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    if isinstance(output, dict):
        inner = ("past_key", "attentions", *["hidden_state"] * ("logits" in output))
        output = [value for key, value in output.items() if not any(w in key for w in inner)]
    return [tensor for tensor in tensors(output) if tensor.is_floating_point()]


def _masked(original, narrowed, changes, batch):
    masked = copy.deepcopy(original)
    parameters = dict(masked.named_parameters())
    for change in changes:
        if (tensor := parameters.get(change["path"])) is not None:
            gone = sorted(set(range(tensor.shape[change["axis"]])) - set(change["kept"]))
            tensor.data.index_fill_(change["axis"], torch.tensor(gone), 0)
    ran, hooks = set(), []
    for path, layer in narrowed.named_modules():
        inner = [m for m in layer.modules() if isinstance(m, (nn.Linear, nn.Conv1d, nn.Conv2d))]
        if _TAKES_STATISTICS.search(type(layer).__name__) and inner in ([], [layer]):

            def note(_, args, output, path=path):
                if args and isinstance(output, torch.Tensor):
                    ran.add(path)

            hooks.append(layer.register_forward_hook(note))
    results(narrowed, batch)
    for hook in hooks:
        hook.remove()
    for path in ran:
        own = [change for change in changes if change["path"].startswith(f"{path}.")]
        layer = narrowed.get_submodule(path)
        if (own or not list(layer.parameters())) and not hasattr(layer, "num_batches_tracked"):
            masked.get_submodule(path).register_forward_hook(_stand_in(layer, own))
    return masked


def _stand_in(layer, changes):
    def kept(tensor, dim, axis):
        fitting = [change for change in changes if change["old"] == tensor.shape[dim]]
        if fitting:
            return torch.tensor(min(fitting, key=lambda change: change["axis"] != axis)["kept"])
        return tensor.movedim(dim, 0).flatten(1).any(1).nonzero()[:, 0]

    def hook(_, args, output):
        x = args[0]
        if hasattr(layer, "in_channels") or hasattr(layer, "in_features"):
            dim = 1 if hasattr(layer, "in_channels") else -1
            size = getattr(layer, "in_channels", None) or layer.in_features
            inputs = int(getattr(layer, "groups", 1) == 1 and not getattr(layer, "transposed", 0))
            small = layer(x if x.shape[dim] == size else x.index_select(dim, kept(x, dim, inputs)))
            if small.shape == output.shape:
                return small
            outputs = kept(output, dim, int(getattr(layer, "transposed", False)))
            return torch.zeros_like(output).index_copy(dim, outputs, small)
        sizes = {change["old"] for change in changes}
        dims = [d for d in (-1, 1, -2) if -x.ndim <= d < x.ndim and x.shape[d] in sizes] or [-1]
        for dim in dims:
            places = kept(x, dim, 0)
            if len(places) in (0, x.shape[dim]):
                return None
            rest = [a.index_select(dim, places) if _is_like(a, x) else a for a in args[1:]]
            try:
                small = layer(x.index_select(dim, places), *rest)
                return torch.zeros_like(output).index_copy(dim, places, small)
            except (RuntimeError, IndexError):  # another dimension has the same size
                continue
        return None

    return hook


def _is_like(value, tensor):
    return isinstance(value, torch.Tensor) and value.shape == tensor.shape


def _untrue_sizes(model):
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            sizes = layer.out_features, layer.in_features
        elif isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
            sizes = layer.out_channels, layer.in_channels // layer.groups
        else:
            continue
        if layer.weight.shape[:2] != sizes:
            yield path


def judge(original, narrowed, changes, batch):
    """Raises `Whole` or `Wrong`. The batch should be another than the stage had."""
    if count(narrowed) >= count(original):
        raise Whole
    if untrue := set(_untrue_sizes(narrowed)) - set(_untrue_sizes(original)):
        raise Wrong(f"{min(untrue)} has other sizes than its weight")
    try:
        got = results(narrowed, batch)
    except Exception as error:
        raise Wrong(f"its forward fails: {error}") from error
    expected = results(_masked(original, narrowed, changes, batch), batch)
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        raise Wrong("its outputs have other shapes")
    for one, other in zip(got, expected, strict=True):
        one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
        if one.numel() and (gap := (one - other).abs().max()) > 1e-3 * other.abs().max():
            raise Wrong(f"an output is off by {gap / other.abs().max():.2g} of its largest value")


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def narrowed(model, batch, **rule):
    """A narrowed copy, and the stage's record."""
    recipe = {"seed": 0, "stages": {"narrow": {"rules": {"all": {"keep": 0.75, **rule}}}}}
    result = trainprep.prepare(recipe, copy.deepcopy(model), batch)
    return result.model, result.manifest["stages"][-1]


def narrow(subject):
    """With all units at `keep: 0.75` it shrinks, and equals the masked original on other inputs."""
    original = unblinded(subject.original)
    model, record = narrowed(original, subject.batch, units=ALL_UNITS, optional=True)
    if not record["changes"]:
        raise Whole(*[whole["reason"] for whole in record["details"].get("whole", ())][:2])
    judge(original, model, record["changes"], {k: v.flip(-1) for k, v in subject.batch.items()})

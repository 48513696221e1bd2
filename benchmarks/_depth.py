"""The census's columns for `remove`: take out a middle block, export and reload."""

import tempfile
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

import trainprep
from benchmarks import _architectures
from benchmarks._subject import Skip, tensors
from trainprep._protocol import Context
from trainprep._storage.exporting import Export
from trainprep._storage.pretrained import write
from trainprep.core import Batch


def _deeper(subject):
    """A model that transformers alone saves and reloads, with four blocks, to have a middle.

    Not every config is valid with fewer blocks or other widths, so then other versions are tried.
    """
    telling = _architectures._telling_layers

    def four(fields, depth):
        return sorted({*range(min(depth, 4)), *telling(fields, depth)})

    makers = subject.make, *_architectures._transformers(subject.name.partition("/")[2])
    for make, layers in product(makers, (four, telling, lambda _, depth: range(depth))):
        with suppress(Exception), mock.patch.object(_architectures, "_telling_layers", layers):
            _architectures._check_size(make, 2 * _architectures.MOST_PARAMETERS["transformers"])
            torch.manual_seed(0)
            model = _awake(make().eval())
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                _reloads(subject, model, folder)
            return model
    raise Skip


def _middle_block(subject, model):
    """Of the list of repeated blocks that has the most parameters.

    One that changes the shape is sure to be refused, so it is taken only if there is no other.
    Nothing is renumbered after a list's last, so that is taken only if all of its class are last.
    """
    lists = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(module) > 1
        if all(type(entry).__module__.startswith("transformers") for entry in module)
        if len({_widths(entry) for entry in module}) == 1 or "layer" in path.rpartition(".")[2]
    }
    if not lists:
        raise Skip
    blocks, reshaping, lasts = [], set(), set()
    for path in sorted(lists, key=lists.get, reverse=True):
        names = [name for name, _ in model.get_submodule(path).named_children()]
        blocks += [f"{path}.{name}" for name in names[(len(names) - 1) // 2 :]]
        lasts.add(blocks[-1])

    def note(block, _, args, kwargs, output):
        given, made = tensors((args, kwargs)), tensors(output)
        if given and made and made[0].shape not in {each.shape for each in given}:
            reshaping.add(block)

    with ExitStack() as hooks:
        for block in blocks:
            hook = partial(note, block)
            layer = model.get_submodule(block)
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        subject.output(model)
    blocks = [block for block in blocks if block not in reshaping] or blocks
    kind = type(model.get_submodule(blocks[0]))
    alike = (block for block in blocks if type(model.get_submodule(block)) is kind)
    return min(alike, key=lasts.__contains__)


def _widths(entry):
    return next((parameter.shape[-1:] for parameter in entry.parameters()), None)


def _awake(model):
    """Zero scales and biases would hide a wrong reload."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < 1e-4:
                parameter.uniform_(0.05, 0.2)
    return model


def _reloads(subject, model, folder):
    reloaded = type(model).from_pretrained(folder).eval()
    got, expected = tensors(subject.output(reloaded)), tensors(subject.output(model))
    for one, other in zip(got, expected, strict=True):
        scale = float(other.float().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=0, atol=1e-4 * scale, equal_nan=True)


@lru_cache(maxsize=1)
def _refusal(subject):
    """Why the shortened model is not exported. None if it is, and reloads to the same outputs."""
    if not isinstance(subject.original, transformers.PreTrainedModel):
        raise Skip
    transformers.utils.logging.disable_progress_bar()
    batch, model = subject.batch, _deeper(subject)
    block = _middle_block(subject, model)
    try:
        result = trainprep.prepare({"stages": {"prune": {"remove": block}}}, model, batch)
    except trainprep.RecipeError as error:
        return str(error)
    records = result.manifest["stages"]
    findings = {found["check"]: found["message"] for found in records[-1]["findings"]}
    warned = findings.keys() & {"reload", "layer_count"}
    context = Context(0, {}, None, records=records, inputs=lambda: [Batch(kwargs=subject.batch)])
    with tempfile.TemporaryDirectory() as folder:
        try:
            write(Export(model, context), Path(folder, "pretrained"))
        except trainprep.RecipeError as error:
            assert warned, f"`prepare` did not warn of this: {error}"
            return f"{block}: {findings[warned.pop()]}"
        assert not warned, f"a false alarm: {findings}"
        _reloads(subject, model, Path(folder, "pretrained"))
    return findings.get("renumbered") and f"{block}: {findings['renumbered']}"


def remove(subject):
    """The reload has the same outputs; or `prepare` warns, and the export is refused."""
    _refusal(subject)


def remove_exported(subject):
    """The same, where a refusal or a warning does not count."""
    assert not (refusal := _refusal(subject)), refusal

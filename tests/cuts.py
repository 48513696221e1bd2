"""Judging a cut model against hooks on an untouched copy, apart from trainprep's own check."""

import copy
import io
import random
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import trainprep


def cut(model, inputs, optimizer=None, **options):
    """Cut `model` in place, and return the stage's record."""
    recipe = {"seed": 0, "stages": {"prune": options}}
    return trainprep.prepare(recipe, model, inputs, optimizer).manifest["stages"][-1]


def awake(model):
    """Zero-initialised scales and biases would hide a wrong cut."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-4:
                parameter.uniform_(0.2, 0.6)
    return model


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@contextmanager
def reseeded(model):
    """Seed at the start and the end of each module call."""
    calls = Counter()

    def seed(name, *_):
        calls[name] += 1
        number = zlib.crc32(f"{name} {calls[name]}".encode())
        torch.default_generator.manual_seed(number)
        random.seed(number)
        np.random.seed(number)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(seed, f"in {name}")))
            hooks.enter_context(module.register_forward_hook(partial(seed, f"out {name}")))
        yield


class _AllSeen(BaseException):
    """Ends a forward whose rest nobody looks at."""


def hooked(model, batch, fetches, feeds=None):
    """What hooks see at `fetches`, while others put `feeds` in place of modules' first outputs."""
    seen, calls = {}, Counter()

    def watch(name, module, args, output):
        calls[name] += 1
        if calls[name] - 1 == int(name.partition(":")[2] or 0):
            seen[name] = tree_map_only(torch.Tensor, torch.clone, output)
            if seen.keys() >= set(fetches):
                raise _AllSeen

    def feed(value, module, args, output):
        return (value.clone(), *output[1:]) if isinstance(output, tuple) else value.clone()

    with ExitStack() as hooks:
        for name, value in (feeds or {}).items():
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(feed, value))
            )
        for name in filter(None, fetches):
            module = model.get_submodule(name.partition(":")[0])
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        with reseeded(model), suppress(_AllSeen):
            seen[None] = model(**copy.deepcopy(batch))
    return [seen[name] for name in fetches]


def assert_close(got, expected):
    got, expected = tensors(got), tensors(expected)
    assert len(got) == len(expected) > 0
    for one, other in zip(got, expected, strict=True):
        scale = float(other.detach().abs().max()) if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-5 * scale)


def gradients(model, values):
    model.zero_grad()
    weights = torch.Generator().manual_seed(0)
    floats = [value for value in tensors(values) if value.requires_grad]
    sum((v * torch.randn(v.shape, generator=weights)).sum() for v in floats).backward()
    return {name: p.grad for name, p in model.named_parameters(remove_duplicate=False)}


def assert_agrees(run, model, original, batch, fetches, feed=None, needed=()):
    """`run(batch)` gives the fetched values of `model`, and gradients, as `original` does."""
    for training in (False, True):
        original.train(training), model.train(training)
        feeds, given = {}, copy.deepcopy(batch)
        if feed:
            state = copy.deepcopy(dict(original.named_buffers()))
            with torch.no_grad(), _unfused():
                own = tensors(hooked(original, batch, [feed]))[0]
            original.load_state_dict(state, strict=False)
            feeds = {feed: own + own.std() * torch.randn_like(own)}
            hollow = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch)
            given = {k: (given if k in needed else hollow)[k] for k in batch} | {"feed": feeds}
        expected = hooked(original, batch, fetches, feeds)
        with reseeded(model):
            got = run(given)
        assert_close(got, expected)
    ours, theirs = gradients(model, got), gradients(original, expected)
    for name, gradient in theirs.items():
        if gradient is not None and gradient.any():
            assert ours.get(name) is not None, f"{name} should train"
            assert_close(ours[name], gradient)
        else:
            assert ours.get(name) is None or not ours[name].any(), name
    assert model.state_dict().keys() <= original.state_dict().keys()


@contextmanager
def _unfused():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def doubled(batch):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, batch)


def _can_be_pickled(model):
    with suppress(Exception):
        pickled(model)
        return True
    return False


def judge(original: nn.Module, batches, fetch, feed=None):
    """Cut a copy of `original`, and hold it to every check. Returns the copy and its record."""
    model, original = copy.deepcopy(original), copy.deepcopy(original)
    record = cut(model, copy.deepcopy(batches[0]), fetch=fetch, feed=feed)
    fetches = fetch if isinstance(fetch, list) else [fetch]

    def check(model, batch):
        def run(given):
            output = model(**given)
            return [output[name] for name in fetch] if isinstance(fetch, list) else [output]

        assert_agrees(
            run, model, original, batch, fetches, feed, record["details"]["needed_inputs"]
        )

    for batch in batches:
        check(model, batch)
    try:
        again = pickled(model)
    except Exception:
        assert not _can_be_pickled(original), "the cut made the model unfit for pickle"
        again = copy.deepcopy(model)
    try:
        with torch.no_grad():
            original.double().eval()(**doubled(batches[-1]))
    except RuntimeError:  # the original has a kernel without doubles
        original.float()
        check(again.double().float(), batches[-1])
    else:
        check(again.double(), doubled(batches[-1]))
    return model, record

"""Every stage on a tiny model of every architecture that the installed libraries have.

    python -m benchmarks.census [--columns init,head] [NAME ...]

A name is a pattern, such as `transformers/*moe*` or `timm/*`. A column is one function. It
returns if the stage works, raises if not, and raises `Skip` if it does not apply to the model.
"""

import argparse
import copy
import fnmatch
import gc
import logging
import math
import multiprocessing
import warnings
from collections import Counter
from functools import lru_cache

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import trainprep
from benchmarks import _architectures
from benchmarks._alarms import planted_fault, quiet
from benchmarks._depth import remove, remove_exported
from benchmarks._harness import Row
from benchmarks._narrowed import narrow
from benchmarks._subject import Skip, Subject, tensors
from benchmarks._weight_uses import weight_uses

TARGET, SECONDS = 98, 60


@lru_cache(maxsize=1)
def _missed_by_init(subject):
    """The weights that family rules miss or give a wrong fan-in, and those that are named."""
    uses = weight_uses(subject.original, subject.batch)
    drawn = {"scheme": "kaiming_normal", "activation": "linear", "optional": True}
    rules = {
        "maps": {"type": ["linear", "conv", "deconv", "embedding", "rnn"], **drawn},
        "norms": {"type": "norm", "scheme": "constant", "value": 0.75, "optional": True},
    }
    model, record = subject.prepared(init={"rules": rules})
    old, new = dict(subject.original.named_parameters()), dict(model.named_parameters())
    missed = [name for name in uses if not _is_drawn(old[name], new[name], uses[name])]
    return missed, {path for found in record["findings"] for path in found.get("paths", ())}


def _sample(tensor):
    return tensor.detach().flatten()[: 1 << 14]


def _is_drawn(old, new, uses):
    if torch.equal(old, new):
        return False
    values = _sample(new)
    values = values[values != 0]  # without a padding row
    rms, error = float(values.square().mean().sqrt()), 0.02 + 4 / math.sqrt(2 * len(values))
    fans = [use.fan_in for use in uses if use.fan_in]
    return not fans or any(abs(rms * math.sqrt(fan) - 1) < error for fan in fans)


def _assert_same(got, expected):
    for one, other in zip(tensors(got), tensors(expected), strict=True):
        if not torch.equal(one, other):
            torch.testing.assert_close(one, other, equal_nan=True)


# ---- The columns ----


def constructed():
    return constructed.make()


def build(subject):
    """With its fills postponed, the model has the constructor's ties, constants and spreads."""
    constructed.make = subject.make
    nothing = {"rules": {"none": {"path": "nowhere", "scheme": "zeros", "optional": True}}}
    recipe = {"model": {"_target_": f"{__name__}.constructed"}, "stages": {"init": nothing}}
    model = trainprep.prepare(recipe).model
    assert [*dict(model.named_parameters())] == [*dict(subject.original.named_parameters())]
    state, one, other = model.state_dict(), subject.original.state_dict(), None
    torch.manual_seed(1)
    for name, expected in one.items():
        got = state[name]
        if not isinstance(got, torch.Tensor) or torch.equal(got, expected):
            continue
        other = other or subject.make().state_dict()
        assert not torch.equal(expected, other[name]), f"{name} is not the constructor's constant"
        spreads = [float(_sample(t).double().std()) for t in (got, expected, other[name])]
        if got.numel() >= 256 and 0.8 < spreads[1] / (spreads[2] or math.inf) < 1.25:
            assert 0.7 < spreads[0] / spreads[1] < 1.4, f"{name} has another spread"


def init(subject):
    """Each weight that the forward uses is drawn with the right fan-in, or named in a warning."""
    missed, named = _missed_by_init(subject)
    silent = [name for name in missed if name not in named]
    assert not silent, f"{len(silent)} missed in silence: {silent[:3]}"


def init_drawn(subject):
    """The same, where a warning does not count."""
    missed, _ = _missed_by_init(subject)
    assert not missed, f"{len(missed)} missed: {missed[:3]}"


class _Dropouts(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        rate = kwargs.get("dropout_p", 0)
        if "dropout" in name and kwargs.get("training", True):
            rate = kwargs.get("p", args[1] if len(args) > 1 else 0)
        assert not rate, f"{name} still drops {rate}"
        return func(*args, **kwargs)


def setattr_(subject):
    """After freezing and `dropout_rates: 0`, nothing trains, and train mode drops nothing."""
    subject.require_training()
    values = {"requires_grad": False, "dropout_rates": 0}
    model, _ = subject.prepared(setattr={"rules": {"all": {"set": values, "optional": True}}})
    assert not any(parameter.requires_grad for parameter in model.parameters())
    with _Dropouts():
        subject.output(model.train())


class NewLinear(nn.Linear):
    pass


def replace(subject):
    """Every Linear is swapped for one that carries its weights, and the outputs stay."""
    paths = [p for p, layer in subject.original.named_modules() if type(layer) is nn.Linear]
    if not paths:
        raise Skip
    rule = {"path": paths, "with": f"{__name__}.NewLinear", "carry_weights": True}
    rule["from_old"] = ["in_features", "out_features", "bias"]
    model, _ = subject.prepared(replace={"rules": {"linears": rule}})
    assert not any(type(layer) is nn.Linear for layer in model.modules())
    _assert_same(subject.output(model), subject.output(subject.original))


def prune(subject):
    """Cut at the layer half way through the forward, it returns what a hook sees there."""
    subject.require_training()
    hooked, calls = copy.deepcopy(subject.original), []
    for path, layer in hooked.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d)) or "Norm" in type(layer).__name__:
            layer.register_forward_hook(
                lambda _, __, out, path=path: calls.append((path, copy.deepcopy(out)))
            )
    subject.output(hooked)
    counts = Counter(path for path, _ in calls)
    if not (once := [call for call in calls if counts[call[0]] == 1]):
        raise Skip
    path, expected = once[len(once) // 2]
    model, _ = subject.prepared(prune={"fetch": path})
    _assert_same(subject.output(model), expected)


def head(subject):
    """With only `out_features` given, the model returns that many logits for each example."""
    model, _ = subject.prepared(head={"out_features": 5})
    logits = model(**subject.batch)
    assert logits.shape == (_architectures.BATCH, 5), f"it returns {list(logits.shape)}"
    (gradient,) = torch.autograd.grad(logits.sum(), model.task_head.bias)
    assert torch.all(gradient == _architectures.BATCH)


def verify(subject):
    """It reaches a verdict, and leaves the model as it was."""
    model, _ = subject.prepared(verify={"on_fail": "warn", "batches": 1})
    _assert_same(model.state_dict(), subject.original.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())


_STAGES = (build, init, init_drawn, setattr_, replace, prune, head, verify)
COLUMNS = {column.__name__.rstrip("_"): column for column in (*_STAGES, quiet, planted_fault)}
COLUMNS |= {"remove": remove, "remove_exported": remove_exported, "narrow": narrow}
#: Those that differ from `TARGET`. A column without one is published for comparison.
TARGETS = {"init_drawn": None, "remove_exported": None, "quiet": 99, "planted_fault": 99}
TARGETS |= {"narrow": 90}


# ---- Running them ----


def _outcome(column, subject):
    try:
        column(subject)
    except Skip:
        return "skip"
    except Exception as error:
        return _told(error)
    return "ok"


def _told(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _examine(name, columns, send):
    try:
        subject = Subject(name)
    except Exception as error:
        send(("built", _told(error)))
        return
    send(("built", "ok"))
    send(("batch", _outcome(lambda subject: subject.batch, subject)))
    for column in columns:
        send((column, _outcome(COLUMNS[column], subject)))


def examined(name, columns):
    """Each column's outcome, from a process of its own. A crash or a hang fails those left."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=_examine, args=(name, columns, sender.send))
    child.start()
    sender.close()
    outcomes = {}
    try:
        while receiver.poll(SECONDS):
            outcomes.update([receiver.recv()])
    except EOFError:
        pass
    child.kill()
    child.join()
    expected = ["built", *(columns if outcomes.get("built") == "ok" else ())]
    return dict.fromkeys(expected, "crashed or hung") | outcomes


def run(patterns=("*",), columns=tuple(COLUMNS)):
    torch.set_num_threads(1)  # a fork does not inherit torch's threads
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.utils.hub.constants.HF_HUB_OFFLINE = True
    names = [n for n in _architectures.names() if any(fnmatch.fnmatch(n, p) for p in patterns)]
    _examine("transformers/llama", columns, lambda _: None)  # what loads on first use, loads once
    gc.freeze()  # or a collection in each fork would copy the whole heap
    tally = {column: Counter() for column in ("built", "batch", *columns)}
    for name in names:
        for column, outcome in examined(name, columns).items():
            tally[column][outcome if outcome in ("ok", "skip") else "failed"] += 1
            if outcome not in ("ok", "skip"):
                print(f"  {name} {column}: {outcome}", flush=True)
    built, with_batch = tally["built"]["ok"], tally["batch"]["ok"]
    detail = f"{len(names) - built} could not be built, and {built - with_batch} have no batch"
    yield Row("architectures built", built, detail=detail)
    for column in columns:
        works, tried = tally[column]["ok"], tally[column]["ok"] + tally[column]["failed"]
        if tried:
            target = TARGETS.get(column, TARGET)
            yield Row(f"{column}, %", 100 * works / tried, None, target, f"{works} of {tried}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--columns", default=",".join(COLUMNS), help="default: %(default)s")
    arguments = parser.parse_args()
    chosen = list(filter(None, arguments.columns.split(",")))
    if unknown := set(chosen) - set(COLUMNS):
        parser.error(f"no column {', '.join(unknown)}. Choose from: {', '.join(COLUMNS)}.")
    rows = list(run(arguments.names, chosen))
    print(*rows, sep="\n")
    raise SystemExit(any(row.missed for row in rows))

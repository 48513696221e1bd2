"""narrow against Torch-Pruning, on the zoo and in time. Its memory, and the narrowed step."""

import copy
import gc
import multiprocessing
import signal
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch_pruning
import torchvision
import transformers
from torch import nn

import trainprep
from benchmarks import _narrowed
from benchmarks._harness import Row, median_seconds
from benchmarks._narrowed import ALL_UNITS, Whole, Wrong, judge, results, unblinded
from benchmarks._subject import tensors
from tests.zoo import ZOO

#: Of processor time for one model. Torch-Pruning never ends on some.
SECONDS = 10
SMOL = "HuggingFaceTB/SmolLM2-135M"


def forked(work):
    """What `work` returns in a process of its own; None if that ends before it does."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        child.join()


# ---- The zoo ----


def by_trainprep(original, batch):
    model, record = _narrowed.narrowed(original, batch, units=ALL_UNITS, by="magnitude")
    return model, record["changes"]


def prune_with_torch_pruning(model, batch, spared):
    pruner = torch_pruning.pruner.BasePruner(
        model,
        batch,
        importance=torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.25,
        ignored_layers=spared,
        forward_fn=lambda model, batch: model(**batch),
        output_transform=lambda output: [t for t in _logits(output) if t.requires_grad],
    )
    pruner.step()


def _logits(output):
    return tensors(getattr(output, "logits", output))


def by_torch_pruning(original, batch):
    """Unaided, except that it is told the layers whose outputs are the model's."""
    model, widths = (
        copy.deepcopy(original),
        {t.shape[d] for t in results(original, batch) for d in (1, -1) if t.ndim > 1},
    )
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]
    prune_with_torch_pruning(model, batch, [m for m in layers[-2:] if len(m.weight) in widths])
    return model, list(_changes(original, model))


def _changes(original, model):
    """The indices that stayed, found from the values of the weights."""
    old = dict(original.named_parameters())
    for path, new in model.named_parameters():
        for axis in range(new.ndim if path in old else 0):
            if new.shape[axis] != (size := old[path].shape[axis]):
                rows = [
                    t.detach().movedim(axis, 0).reshape(t.shape[axis], -1) for t in (old[path], new)
                ]
                kept, at = [], 0
                for row in rows[1][:, :8]:
                    while at < size and not torch.isin(row, rows[0][at]).all():
                        at += 1
                    kept.append(at)
                    at += 1
                yield {"path": path, "axis": axis, "kept": kept, "old": size}


def outcome(tool, name):
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)  # its signal ends the process
    torch.manual_seed(0)
    original = unblinded(ZOO[name].make())
    try:
        model, changes = tool(original, ZOO[name].batch())
    except Exception:
        return "crash"
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    try:
        judge(original, model, changes, ZOO[name].batch(1))
    except (Whole, Wrong) as verdict:
        return type(verdict).__name__.lower()
    return "sound"


def zoo(names=tuple(ZOO)):
    for label, tool in (("trainprep", by_trainprep), ("Torch-Pruning", by_torch_pruning)):
        tally = Counter(forked(lambda t=tool, n=name: outcome(t, n)) or "no end" for name in names)
        detail = ", ".join(f"{count} {word}" for word, count in tally.most_common())
        target = len(names) if tool is by_trainprep else None
        yield Row(f"zoo models that shrink soundly: {label}", tally["sound"], None, target, detail)


# ---- Time and memory ----


def resnet():
    model = torchvision.models.resnet50().eval()
    return model, {"x": torch.randn(1, 3, 224, 224)}, ["inner", "stream"], lambda m: [m.fc]


def smol(dtype=torch.float32):
    """Only the MLPs, as Torch-Pruning takes minutes over the stream."""

    def spared(model):
        blocks = model.model.layers
        rest = [layer for b in blocks for layer in (*b.self_attn.children(), b.mlp.down_proj)]
        return [model.lm_head, model.model.embed_tokens, *rest]

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
    return copy.deepcopy(model), {"input_ids": torch.randint(1000, (1, 64))}, ["inner"], spared


def narrow_in_place(model, batch, units, by="magnitude"):
    rule = {"keep": 0.75, "units": units, "by": by}
    trainprep.prepare({"stages": {"narrow": {"rules": {"all": rule}}}}, model, batch)
    return model


def time_of(label, make, rounds=3):
    original, batch, units, spared = make()
    copies = [copy.deepcopy(original) for _ in range(2 * rounds + 2)]

    def theirs():
        model = copies.pop()
        prune_with_torch_pruning(model, batch, spared(model))

    times = median_seconds(
        lambda: narrow_in_place(copies.pop(), batch, units), theirs, rounds=rounds
    )
    detail = "{:.2f} s against {:.2f} s".format(*times)
    return Row(f"{label}: the stage / Torch-Pruning", times[0] / times[1], 1.0, detail=detail)


def _status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])


def memory_of(label, make):
    def peak():
        model, batch, units, _ = make()
        results(model, batch)  # libraries load on first use
        weights = sum(parameter.nbytes for parameter in model.parameters())
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        narrow_in_place(model, batch, units, by="activation")
        return 1 + (_status("VmHWM") - before) / weights

    return Row(f"{label}: peak memory / the weights", forked(peak), 3.0)


def step_of(rounds=41):
    def llama(width, heads, inner):
        sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
        config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=4, **sizes)
        return transformers.LlamaForCausalLM(config)

    def step(model):
        optimizer = torch.optim.AdamW(model.parameters())

        def work():
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()

        return work

    tokens = torch.randint(512, (4, 64))
    ours, by_hand = narrow_in_place(llama(256, 8, 1024), tokens, ALL_UNITS), llama(192, 6, 768)
    assert _narrowed.count(ours) == _narrowed.count(by_hand)
    times = median_seconds(step(ours), step(by_hand), rounds=rounds, warmup=3)
    return Row("a narrowed Llama's step / one built at that size", times[0] / times[1], 1.02)


def run():
    torch.set_num_threads(1)  # a fork does not inherit torch's threads
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    by_trainprep(ZOO["llama"].make(), ZOO["llama"].batch())  # what loads on first use, loads once
    if Path("/proc/self/clear_refs").exists():
        yield memory_of("ResNet-50", resnet)
        yield memory_of("SmolLM2-135M", smol)
        yield memory_of("SmolLM2-135M in bfloat16", lambda: smol(torch.bfloat16))
    yield from zoo()
    yield step_of()
    yield time_of("ResNet-50", resnet)
    yield time_of("SmolLM2-135M", smol)

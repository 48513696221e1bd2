"""A cut model against a hand-written truncation, and the cost of making the cut."""

import copy
import itertools
import statistics
import time
import weakref

import torch
from torch import nn

import trainprep
from benchmarks._harness import Row, median_seconds


def resnet():
    from torchvision.models import resnet50

    model, x = resnet50(), torch.randn(8, 3, 224, 224)
    parts = copy.deepcopy(list(model.children())[:6])
    whole, fed = nn.Sequential(*parts), torch.randn(8, 256, 56, 56)
    by_hand = {None: (whole, lambda: whole(x)), "layer1": (parts[5], lambda: parts[5](fed))}
    return "ResNet-50 to layer2", model, {"x": x}, "layer2", fed, by_hand


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = LlamaConfig(num_hidden_layers=12, vocab_size=2000, use_cache=False, **sizes)
    model, ids = LlamaForCausalLM(config), torch.randint(2000, (4, 128))
    whole, rest, fed = (
        copy.deepcopy(model.model),
        copy.deepcopy(model.model),
        torch.randn(4, 128, 512),
    )
    whole.layers, rest.layers = whole.layers[:5], rest.layers[2:5]
    whole.norm = rest.norm = nn.Identity()
    by_hand = {
        None: (whole, lambda: whole(ids).last_hidden_state),
        "model.layers.1": (rest, lambda: rest(inputs_embeds=fed).last_hidden_state),
    }
    return "Llama to layer 4", model, {"input_ids": ids}, "model.layers.4", fed, by_hand


def cut(model, batch, **options):
    return trainprep.prepare({"stages": {"prune": options}}, model, batch).model


def step(model, forward):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def work():
        optimizer.zero_grad()
        forward().square().mean().backward()
        optimizer.step()

    return work


def peak_bytes(work):
    """The most that torch's CPU allocator holds during `work`, above what it held before."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def training(name, model, batch, fetch, fed, by_hand):
    for feed, theirs in by_hand.items():
        ours = cut(copy.deepcopy(model), batch, fetch=fetch, feed=feed)
        call = batch | ({"feed": {feed: fed}} if feed else {})
        works = step(ours, lambda ours=ours, call=call: ours(**call)), step(*theirs)
        times = median_seconds(*works, rounds=15)
        work = f"{name}{', fed' if feed else ''}: step / hand-written"
        detail = f"{times[0]:.3f} s, {times[1]:.3f} s"
        yield Row(work, times[0] / times[1], at_most=1.10 if feed else 1.05, detail=detail)


def cutting(name, model, batch, fetch, fed, by_hand):
    def forward():
        with torch.no_grad():
            model(**batch)

    model.eval()
    feed = list(by_hand)[1]
    for label, options in (("", {}), (", fed", {"feed": feed})):
        ratios = []
        for _ in range(3):
            twin = copy.deepcopy(model)
            plain, start = median_seconds(forward, rounds=1, warmup=0)[0], time.perf_counter()
            cut(twin, batch, fetch=fetch, **options)
            ratios.append((time.perf_counter() - start) / plain)
        yield Row(f"{name}{label}: the stage / a forward", statistics.median(ratios), at_most=12)

    twin, plain = copy.deepcopy(model), peak_bytes(forward)
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in twin.parameters()]
    peak = peak_bytes(lambda: cut(twin, batch, fetch=fetch))
    detail = f"{peak / 1e6:.0f} MB, {plain / 1e6:.0f} MB"
    yield Row(
        f"{name}: the stage's peak memory / a forward's", peak / plain, at_most=2, detail=detail
    )
    alive = sum(storage().nbytes() for storage in storages if storage() is not None)
    kept = sum(parameter.nbytes for parameter in twin.parameters())
    yield Row(f"{name}: weights still in memory / weights kept", alive / kept, at_most=1)


def run():
    for make in (resnet, llama):
        torch.manual_seed(0)
        case = make()
        yield from training(*case)
        yield from cutting(*case)

import copy
import io
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.zoo import ZOO
from trainprep.core import Tree
from trainprep.core._construct.postpone import postponing


def built(make, seed=0, **options):
    torch.manual_seed(seed)
    with postponing(**options) as deferred:
        made = make()
    return made, deferred


def flushed(make, seed=0):
    made, deferred = built(make, seed)
    deferred.flush()
    return made


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(tensor):
    with torch.inference_mode():
        return torch.full((4, 3), 3.0).t().reshape(-1).to(torch.float64)


READS = {
    "sum": lambda t: t.sum() / 12,
    "item": lambda t: t[1, 2].item(),
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: t.numpy().copy(),
    "array": lambda t: np.asarray(t).copy(),
    "dlpack": lambda t: np.from_dlpack(t).copy(),
    "repr": lambda t: float(repr(t)[9:11]),
    "format": lambda t: float(f"{t[0, 0]:.1f}"),
    "nested list": lambda t: torch.tensor([t[0, 0], t[1, 1]]),
    "legacy constructor": lambda t: torch.Tensor([t[0, 0], t[1, 1]]),
    "new_tensor": lambda t: torch.ones(1).new_tensor([t[0, 0]]),
    "deepcopy": copy.deepcopy,
    "deepcopy of a parameter": lambda t: copy.deepcopy(nn.Parameter(t)).data,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "pickle of a parameter": lambda t: pickle.loads(pickle.dumps(nn.Parameter(t))).data,
    "save": saved_and_loaded,
    "storage": lambda t: torch.empty(0).set_(t.untyped_storage().clone()),
    "shared": lambda t: t.share_memory_(),
    "resize": lambda t: t.resize_(100)[:12],
    "reshape that copies": lambda t: t.t().reshape(-1),
    "cat": lambda t: torch.cat([t, t]),
    "out": lambda t: torch.add(t, 0, out=torch.zeros(3, 4)),
    "sparse": lambda t: t.to_sparse().to_dense(),
    "integers": lambda t: t.long(),
    "complex": lambda t: t.cfloat().real,
    "broadcast copy": lambda t: torch.zeros(2, 3, 4).copy_(t),
    "foreach": lambda t: torch._foreach_mul([t], 1.0)[0],
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("name", READS)
def test_a_read_sees_the_values(name):
    read = flushed(lambda: READS[name](torch.full((3, 4), 3.0)))
    assert (np.asarray(read) == 3).all()


EDITS = {
    "zero": lambda t, u: t.zero_(),
    "fill row": lambda t, u: t[1].fill_(5),
    "fill column": lambda t, u: t.data[:, -1].fill_(7),
    "assign": lambda t, u: t.__setitem__(0, 2),
    "scale": lambda t, u: t.mul_(1.5),
    "shift part": lambda t, u: t[2:].add_(1),
    "clamp": lambda t, u: t.clamp_(max=3),
    "copy": lambda t, u: t.copy_(u),
    "copy transposed": lambda t, u: t.t().copy_(u),
    "copy row": lambda t, u: t[0].copy_(u[1]),
    "copy derived": lambda t, u: t.copy_((u * 0.1).bfloat16() - 1),
    "add": lambda t, u: t.add_(u),
    "rebind": lambda t, u: setattr(t, "data", u.clone()),
    "share": lambda t, u: setattr(t, "data", u.view(4, 4)),
    "transpose": lambda t, u: t.t_(),
    "numpy": lambda t, u: t.numpy().__setitem__((1, 1), 9),
    "bytes": lambda t, u: t.view(torch.int32).fill_(0x40000000),
    "eye": lambda t, u: nn.init.eye_(t),
}


@given(st.lists(st.tuples(st.sampled_from(list(EDITS)), st.permutations(range(3))), max_size=10))
def test_any_sequence_of_writes_ends_as_it_would_at_once(edits):
    def make():
        tensors = [torch.ones(4, 4), torch.zeros(4, 4), torch.full((4, 4), 2.0)]
        for name, (first, second, _) in edits:
            try:
                EDITS[name](tensors[first], tensors[second])
            except RuntimeError as error:
                assert "single memory location" in str(error)
        return tensors

    expected, (tensors, deferred) = make(), built(make)
    for tensor, plain in zip(tensors, expected, strict=True):
        constant = deferred.constant_of(tensor)
        assert constant is None or plain.eq(constant).all()
    deferred.flush()
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_a_numpy_view_sees_later_fills_and_keeps_its_writes():
    def make():
        weight = torch.randn(50)
        view = weight.numpy()
        weight.fill_(2)
        view[10] += 1
        return weight

    assert flushed(make).sum() == 101


def test_a_write_that_no_mode_sees_is_kept():
    layer, deferred = built(lambda: nn.Linear(8, 8))
    layer.weight.data.fill_(4)
    assert not deferred.is_pending(layer.weight)
    deferred.flush()
    assert layer.weight.eq(4).all() and layer.bias.abs().max() < 0.36


@pytest.mark.parametrize("way", ["new thread", "running pool", "queue"])
def test_other_threads_read_values_and_keep_their_writes(way):
    jobs = queue.Queue()

    def make():
        weight, other = torch.ones(8, 8), torch.full((8,), 2.0)

        def load():
            weight.data[3].add_(other)

        if way == "new thread":
            thread = threading.Thread(target=load)
            thread.start()
            thread.join()
        elif way == "running pool":
            pool.submit(load).result()
        else:
            jobs.put(load)
            waiting.result()
        return weight

    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(lambda: jobs.get()())
        pool.submit(int).result()
        try:
            assert flushed(make).sum() == 80
        finally:
            jobs.put(int)


def draws():
    import timm

    return [
        nn.Linear(200, 100).weight,
        nn.init.trunc_normal_(torch.empty(200, 100), std=2.0),
        timm.layers.trunc_normal_(torch.empty(200, 100), std=2.0),
        (torch.randn(200, 100) * 0.02).half(),
        nn.Embedding(200, 100, padding_idx=3).weight,
        torch.rand_like(torch.empty(200, 100)),
    ]


def test_draws_are_postponed_and_have_their_distribution():
    plain = draws()
    tensors, deferred = built(draws)
    assert all(map(deferred.is_pending, tensors))
    deferred.flush()
    for tensor, expected in zip(tensors, plain, strict=True):
        std = expected.std().item()
        assert tensor.std().item() == pytest.approx(std, rel=0.03)
        assert tensor.mean().item() == pytest.approx(expected.mean().item(), abs=0.05 * std)
    assert tensors[1].abs().max() <= 2 and tensors[2].abs().max() <= 2
    assert not tensors[4][3].any()


def test_values_depend_on_the_seed_and_not_on_when_or_which_fills_run():
    expected = flushed(draws)
    tensors, deferred = built(draws)
    with deferred.overwriting(tensors[0]):
        tensors[0].data.zero_()
    state = torch.get_rng_state()
    deferred.resolve(tensors[-1])
    deferred.flush()
    assert torch.equal(state, torch.get_rng_state()) and not tensors[0].any()
    assert all(map(torch.equal, tensors[1:], expected[1:]))
    assert not any(map(torch.equal, flushed(draws, seed=1), expected))

    def after_a_thread():
        threading.Thread(target=int).start()
        return draws()

    assert all(map(torch.equal, flushed(after_a_thread), expected))


def awkward_draws():
    made = [*draws(), torch.randn(3), torch.randperm(9), torch.randn(5, dtype=torch.float64)]
    with torch.random.fork_rng(devices=[]):
        made += [torch.rand(20), torch.randint(9, (9,)), torch.rand(1)]
    made += [torch.empty(20, 9).T.normal_(), torch.zeros(40)[::2].uniform_(), torch.randn(0)]
    made += [torch.randn(3, dtype=torch.cfloat), nn.init.orthogonal_(torch.empty(5, 5))]
    made += [torch.randn(9, generator=torch.default_generator), torch.randn(17)]
    torch.manual_seed(torch.initial_seed())
    made += [torch.randn(17), nn.init.trunc_normal_(torch.zeros(8, 8)[2], std=2.0)]
    with ThreadPoolExecutor() as pool:
        made += [pool.submit(torch.randn, 9).result(), torch.randn(9)]
        return [*made, pool.submit(torch.randn, 9).result()]


@pytest.mark.parametrize("make", [draws, awkward_draws])
def test_plain_bits_are_those_of_the_plain_constructor_in_any_order(make):
    torch.manual_seed(0)
    expected = make()
    tensors, deferred = built(make, plain_bits=True)
    assert make is not draws or all(map(deferred.is_pending, tensors))
    for tensor, plain in reversed([*zip(tensors, expected, strict=True)]):
        deferred.resolve(tensor)
        assert torch.equal(tensor, plain)


def test_copies_of_a_layer_are_equal_and_stay_pending():
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).double()

    model, deferred = built(make)
    assert all(map(deferred.is_pending, model.parameters()))
    deferred.flush()
    first, second = (layer.state_dict() for layer in model.layers)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_constructors_own_seeding_holds():
    def make():
        own = torch.randn(9, generator=torch.Generator().manual_seed(5))
        torch.manual_seed(7)
        return own, torch.empty(9).normal_(generator=torch.Generator()), torch.randn(9)

    assert all(map(torch.equal, flushed(make, 0), flushed(make, 1)))
    assert all(map(torch.equal, flushed(make)[:2], make()[:2]))


def test_constants_are_known():
    def make():
        return [torch.zeros(4), 0.5 * torch.ones(4).half(), torch.randn(4), torch.arange(4.0)]

    tensors, deferred = built(make)
    assert list(map(deferred.constant_of, tensors)) == [0, 0.5, None, None]


def test_cancelling_never_leaves_unset_memory():
    (whole, halves, failed), deferred = built(lambda: [torch.ones(8) for _ in range(3)])
    deferred.cancel(whole)
    deferred.cancel(halves[:4])
    halves[:4] = 2
    with pytest.raises(KeyboardInterrupt), deferred.overwriting(failed):
        failed[0] = failed[-1] = 5
        raise KeyboardInterrupt
    deferred.flush()
    assert (whole.sum(), halves.sum(), failed.sum()) == (8, 12, 8)


def test_an_error_is_raised_in_place_and_leaves_nothing_behind():
    kept, start, draw = [], threading.Thread.start, nn.init._no_grad_trunc_normal_
    with pytest.raises(RuntimeError, match="std"), postponing():
        kept.append(torch.ones(50))
        torch.empty(4).normal_(0, -1)
    assert kept[0].eq(1).all()
    assert threading.Thread.start is start and nn.init._no_grad_trunc_normal_ is draw
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()


def spread(tensor):
    """Not the std, which timm's trunc_normal_ moves with a rare value 100 of them out."""
    return (tensor - tensor.mean()).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_zoo_models_are_postponed_and_keep_their_distributions(name):
    torch.manual_seed(1)
    plain, other = (Tree(ZOO[name].make()).tensors for _ in range(2))
    model, deferred = built(ZOO[name].make)
    sizes = [(p.numel(), deferred.is_pending(p)) for p in model.parameters()]
    assert sum(size for size, pending in sizes if pending) > 0.99 * sum(size for size, _ in sizes)
    deferred.flush()
    for node, first, second in zip(Tree(model).tensors, plain, other, strict=True):
        value, expected = node.value.detach(), first.value.detach()
        assert node.aliases == first.aliases
        if torch.equal(expected, second.value):
            assert torch.equal(value, expected), node.path
            continue
        assert value.isfinite().all(), node.path
        if value.numel() >= 100:
            noise = 6 / value.numel() ** 0.5
            assert abs(spread(value) / spread(expected) - 1) < noise, node.path
            assert abs(value.mean() - expected.mean()) < 1.5 * noise * expected.std(), node.path


def test_constructors_that_overlap_in_two_threads_leave_nothing_behind():
    def originals():
        return threading.Thread.start, threading.Condition.notify, nn.init._no_grad_trunc_normal_

    before, barrier, pending = originals(), queue.SimpleQueue(), []
    entered = queue.SimpleQueue()  # unlike an Event, it does not end the postponing

    def construct(meanwhile):
        with postponing() as deferred:
            meanwhile()
            pending.append(deferred.is_pending(nn.init.trunc_normal_(torch.empty(9))))

    def second():
        barrier.get(timeout=60)
        construct(lambda: (entered.put(None), barrier.get(timeout=60)))

    thread = threading.Thread(target=second)
    thread.start()
    construct(lambda: (barrier.put(None), entered.get(timeout=60)))  # first in, and first out
    barrier.put(None)
    thread.join()
    assert pending == [True, True] and originals() == before
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_copying_buffers_leaves_the_weights_pending():
    layer = lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))  # noqa: E731
    twin, deferred = built(lambda: copy.deepcopy(layer()))
    assert deferred.is_pending(twin[0].weight)

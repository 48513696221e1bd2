"""A tensor's values depend only on the seed, its path, its shape and fans, and its settings."""

from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.helpers import python
from tests.stages.init_helpers import differing, run, snapshot
from trainprep import init_tensor
from trainprep.stages._init.draws import BLOCK, stream
from trainprep.stages._init.pool import _pieces

SCHEMES = ["normal", "uniform", "trunc_normal", "kaiming_normal", "orthogonal", "sparse"]


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


@pytest.fixture
def set_threads():
    count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(count)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_thread_count_changes_nothing_and_is_restored(scheme, set_threads):
    models = []
    for count in (1, 3):
        set_threads(count)
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(300, 300))
        models.append(named(big=nn.Linear(7001, 301, bias=False), normed=normed))
        run(models[-1], all={"scheme": scheme, "bias": 0})
        assert torch.get_num_threads() == count
    assert not differing(models[0], snapshot(models[1]))


def test_other_rules_layers_and_the_global_state_change_nothing():
    first = named(a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    run(first, one={"scheme": "xavier_normal"})
    torch.manual_seed(99)
    second = named(new=nn.Linear(3, 8), b=nn.Linear(8, 8))
    state = torch.get_rng_state()
    run(second, x={"scheme": "uniform"}, y={"path": "b", "scheme": "xavier_normal", "std": 5})
    assert torch.equal(first.b.weight, second.b.weight)
    assert not torch.equal(first.a.weight, first.b.weight)
    assert torch.equal(state, torch.get_rng_state())


def test_any_alias_gives_the_values_of_the_canonical_path():
    plain, shared = named(a=nn.Linear(8, 8)), nn.Linear(8, 8)
    run(plain, rule={"scheme": "normal"})
    run(named(a=shared, b=shared), rule={"path": "b", "scheme": "normal"})
    assert torch.equal(plain.a.weight, shared.weight)


def test_seeds_that_agree_in_32_bits_differ():
    first, second = (init_tensor(torch.empty(99), "normal", seed=s) for s in (5, 5 + 2**32))
    assert not (first == second).any()


def test_a_stream_takes_all_of_its_state_from_the_key():
    first, second = (stream(0, "w", block).get_state() for block in (0, 1))
    assert (first != second).sum() > 624 * 3.9
    assert not torch.equal(torch.rand(9, generator=stream(0)), torch.rand(9, generator=stream(1)))


def test_blocks_are_uncorrelated_and_do_not_depend_on_what_follows():
    long = init_tensor(torch.empty(10, BLOCK), "normal", seed=0)
    assert (torch.corrcoef(long) - torch.eye(10)).abs().max() < 0.01
    assert torch.equal(init_tensor(torch.empty(2, BLOCK), "normal", seed=0), long[:2])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_memory_format_and_dtype_change_nothing(scheme):
    plain = torch.empty(70, 431, 3, 3)
    others = [plain.to(memory_format=torch.channels_last), plain.double()]
    others.append(torch.empty(plain.numel() + 1)[1:].view_as(plain))
    for tensor in (plain, *others):
        init_tensor(tensor, scheme, seed=1)
    assert all(torch.equal(other.float(), plain) for other in others)


@given(st.permutations(range(3)), st.integers(0, 60), st.integers(0, 60))
def test_pieces_cover_a_range_in_row_major_order(order, start, stop):
    tensor = torch.arange(60).view(3, 4, 5).permute(order)
    covered = [
        value for piece in _pieces(tensor, start, stop) for value in piece.flatten().tolist()
    ]
    assert covered == tensor.flatten()[start:stop].tolist()


def test_torchs_defaults_change_nothing():
    expected = init_tensor(torch.empty(9, 9), "orthogonal", seed=0)
    with torch.inference_mode():
        frozen = torch.empty(9, 9)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            init_tensor(frozen, "orthogonal", seed=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(frozen, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_device_changes_nothing(scheme):
    here, there = (nn.Linear(700, 500, device=device) for device in ("cpu", "cuda"))
    for layer in (here, there):
        run(layer, all={"scheme": scheme})
    assert torch.equal(here.weight, there.weight.cpu())


@pytest.mark.slow
def test_another_process_with_other_seeds_draws_the_same(tmp_path):
    script = (
        "import torch, trainprep; torch.manual_seed(77); layer = torch.nn.Linear(9, 9);"
        "recipe = {'seed': 0, 'stages': {'init': {'rules': {'r': {'scheme': 'normal'}}}}};"
        "print(trainprep.prepare(recipe, layer).model.weight.tolist())"
    )
    done = python("-c", script, cwd=tmp_path, env={"PYTHONHASHSEED": "5", "RANK": "1"}, fresh=True)
    layer = nn.Linear(9, 9)
    run(layer, all={"scheme": "normal"})
    assert done.stdout.strip() == str(layer.weight.tolist()), done.stderr

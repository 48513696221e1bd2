"""Each private part of torch that trainprep leans on. A failure here names what torch changed."""

import contextlib
import io
import logging
import socket
import sys
import threading
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from trainprep._compat import torch as compat

aten = torch.ops.aten


class Operators(compat.EagerDispatchMode):
    def __init__(self, describe=lambda op: op):
        super().__init__()
        self.describe, self.seen = describe, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(self.describe(op))
        return op(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class Hollow(torch.Tensor):
    __torch_function__ = compat.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise LookupError(op)


def raised(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return caught.value


def leaf():
    return torch.ones(2, requires_grad=True)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_a_modules_tables():
    norm = nn.BatchNorm1d(2)
    assert compat.child_table(nn.Sequential(norm)) == {"0": norm}
    assert list(compat.parameter_table(norm)) == ["weight", "bias"]
    assert compat.buffer_table(norm)["running_var"] is norm.running_var
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    names = ("weight", "running_var", "scratch", "eps")
    assert [compat.is_saved(norm, name) for name in names] == [True, True, False, False]


@pytest.mark.parametrize(
    ("table", "hook"),
    [
        (compat.forward_hooks, "forward_hook"),
        (compat.forward_pre_hooks, "forward_pre_hook"),
        (compat.load_pre_hooks, "load_state_dict_pre_hook"),
        (compat.load_post_hooks, "load_state_dict_post_hook"),
        (compat.state_dict_hooks, "state_dict_post_hook"),
    ],
)
def test_a_modules_hooks(table, hook):
    layer = nn.ReLU()
    handle = getattr(layer, f"register_{hook}")(lambda *args: None)
    assert list(table(layer)) == [handle.id]
    assert compat.loads_in_its_own_way(layer) == hook.startswith("load")


def test_a_class_that_loads_in_its_own_way():
    class Renaming(nn.Module):
        def _load_from_state_dict(self, *args):
            calls.append(self)

    calls, layer = [], Renaming()
    nn.Sequential(layer).load_state_dict({})
    assert calls == [layer] and compat.loads_in_its_own_way(layer)
    assert not compat.loads_in_its_own_way(nn.BatchNorm1d(1))


def test_a_state_dict_carries_versions():
    norm = nn.BatchNorm1d(1)
    state = {key: value for key, value in norm.state_dict().items() if "num_batches" not in key}
    assert not norm.load_state_dict(state, strict=False).missing_keys  # taken for an old file
    versions = compat.versions_of(norm.state_dict())
    assert norm.load_state_dict(compat.with_versions(state, versions), False).missing_keys


def test_the_base_classes_of_layers():
    assert all(issubclass(cls, compat.ConvBase) for cls in (nn.Conv1d, nn.ConvTranspose3d))
    assert all(issubclass(cls, compat.NormBase) for cls in (nn.InstanceNorm1d, nn.BatchNorm2d))
    assert issubclass(nn.SyncBatchNorm, compat.BatchNormBase)
    assert not issubclass(nn.InstanceNorm1d, compat.BatchNormBase)
    pools = (nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool2d, nn.AvgPool3d, nn.MaxPool1d)
    assert all(map(issubclass, pools, compat.POOL_BASES))


def test_wrappers():
    layer = nn.Linear(1, 1)
    for wrapper in (torch.compile(layer, backend="eager"), nn.DataParallel(layer)):
        name = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        assert getattr(wrapper, compat.WRAPPERS[name]) is layer
    for module, _, name in (name.rpartition(".") for name in compat.WRAPPERS):
        assert getattr(sys.modules[module], name).__module__ == module


def test_the_attributes_of_rnns_and_lazy_layers():
    assert vars(nn.LSTM(1, 1)).keys() >= compat.RNN_WEIGHT_LISTS
    lazy = nn.LazyLinear(1)
    for name in compat.LAZY_HOOKS:
        getattr(lazy, name).remove()
    assert not compat.forward_pre_hooks(lazy) and not compat.load_pre_hooks(lazy)


def test_the_methods_that_convert_and_copy_a_module():
    layer, calls = nn.Linear(1, 1), []
    assert getattr(layer, compat.REPLICATE)().in_features == 1
    setattr(layer, compat.CONVERT, calls.append)
    layer.double()
    assert calls[0](torch.ones(1)).dtype == torch.float64


def test_reparametrizations():
    spectral = parametrizations.spectral_norm(nn.Linear(2, 3)).parametrizations.weight[0]
    assert compat.PARAMETRIZATIONS[type(spectral).__name__] == "spectral_norm"
    assert list(map(len, compat.singular_vectors(spectral))) == [3, 2]
    layer = parametrizations.weight_norm(nn.Linear(2, 3))
    steps = layer.parametrizations.weight
    assert compat.PARAMETRIZATIONS[type(steps[0]).__name__] == "weight_norm"
    assert torch.equal(compat.weight_norm(steps.original1, steps.original0, 0), layer.weight)
    assert compat.pruned_name(prune.Identity.apply(nn.Linear(1, 1), "bias")) == "bias"


def test_a_convolutions_copy_of_its_padding():
    conv = nn.Conv2d(1, 1, 1, padding_mode="reflect")
    compat.set_padding_copy(conv, [1, 1, 0, 0])
    assert conv(torch.ones(1, 3, 3)).shape == (1, 3, 5)


def test_a_generators_state():
    state = torch.Generator().manual_seed(7).get_state()
    words = state[compat.TWISTER_WORDS].view(torch.int64).tolist()
    assert len(words) == 624 and words[0] == 7
    assert words[623] == (1812433253 * (words[622] ^ words[622] >> 30) + 623) % 2**32


@pytest.mark.parametrize(
    ("block", "seen"),
    [
        (contextlib.nullcontext, (True, True)),
        (compat.no_torch_function, (False, True)),
        (compat.unobserved, (False, True)),
        (compat.no_dispatch, (True, False)),
        (compat.without_modes, (False, False)),
    ],
)
def test_blocks_that_modes_do_not_see(block, seen):
    x = torch.ones(1)
    with Functions() as functions, Operators() as operators, block():
        x.neg()
    assert (torch.Tensor.neg in functions.seen, aten.neg.default in operators.seen) == seen


def test_blocks_without_autocast_or_a_subclasss_function():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(1, 1).as_subclass(Tagged)
    with torch.autocast("cpu"), compat.unobserved():
        assert (x @ x).dtype == torch.float32
    with compat.no_subclass_function():
        assert type(x + 1) is torch.Tensor


def test_what_keeps_dynamo_out():
    def never(graph, inputs):
        raise AssertionError("compiled")

    assert not hasattr(Operators.__torch_dispatch__, "__wrapped__")
    with compat.eager():
        assert torch.compile(lambda x: x + 1, backend=never)(torch.ones(1)) == 2
    spared = compat.without_dynamo(lambda x: x + 1)
    assert torch.compile(lambda x: spared(x), backend=never)(torch.ones(1)) == 2


def test_what_an_operator_declares():
    assert compat.written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert compat.written_arguments(aten.neg.out) == [(1, "out")]
    assert compat.is_mutable(aten.add_.Tensor) and not compat.is_mutable(aten.view.default)
    assert compat.is_plain_operator(aten.neg.default)
    assert not compat.is_plain_operator(torch.ops.higher_order.cond)
    assert compat.composite_kernel(aten.square.default)(torch.tensor(3)) == 9
    assert compat.composite_kernel(aten.mm.default) is None


def test_the_operators_behind_conversions():
    with Operators() as operators:
        with torch.inference_mode():
            nn.Linear(1, 1).half()
        torch.ones(1).half()
    assert {compat.to_copy, compat.can_share_data} <= set(operators.seen)


@pytest.mark.skipif(not hasattr(nn.functional, "grouped_mm"), reason="needs torch's grouped_mm")
def test_the_operator_behind_experts():
    experts = torch.ones(1, 8, 8)
    with Operators() as operators:
        nn.functional.grouped_mm(experts, experts)
    assert compat.grouped_mm in operators.seen


def test_a_loaders_operators_are_known_by_the_stack():
    def loading(function, *args):
        depth = compat.call_depth()
        with Operators(lambda op: compat.is_loading(op, depth)) as operators:
            function(*args)
        return any(operators.seen)

    def load_pretrained():
        return loading(torch.ones(1).copy_, torch.ones(1))

    layer = nn.Linear(1, 1)
    assert loading(layer.load_state_dict, layer.state_dict())
    assert loading(torch.load, saved(torch.ones(1)))
    assert loading(torch.load, saved(torch.ones(1).to(torch.float8_e5m2)))
    assert not load_pretrained()


def test_a_patch_is_for_its_own_thread_and_blocks_end_in_any_order():
    owner, others = type("Owner", (), {"twice": lambda x: 2 * x}), []
    original = owner.twice
    first = compat.patched(owner, "twice", lambda call, x: call(x) + 1)
    first.__enter__()
    with compat.patched(owner, "twice", lambda call, x: -call(x)):
        thread = threading.Thread(target=lambda: others.append(owner.twice(5)))
        thread.start()
        thread.join()
        assert (owner.twice(5), others) == (-11, [10])
        first.__exit__(None, None, None)
        captured = owner.twice
        assert captured(5) == -10
    assert owner.twice is original and captured(5) == 10


def test_a_truncated_normal_is_drawn_by_one_function():
    with compat.patched(nn.init, compat.TRUNCATED_NORMAL, lambda _, x, *args, generator: args):
        assert nn.init.trunc_normal_(torch.ones(1), 1, 2, 3, 4) == (1, 2, 3, 4)


def test_copy_on_write():
    x = torch.ones(4)
    twin = compat.copy_on_write(x)
    assert torch._C._data_address(twin) == torch._C._data_address(x)  # `data_ptr` would copy
    twin.add_(1)
    assert x.sum() == 4 and compat.copy_on_write(torch.from_numpy(torch.ones(1).numpy())) is None


def test_a_tensors_bookkeeping():
    x, weight = torch.ones(2), leaf()
    before = compat.write_count(x)
    x[:1].add_(1)
    assert compat.write_count(x) > before
    assert compat.base_of(x[:1]) is x and compat.base_of(x) is None
    assert compat.step_hooks(weight) == {}
    weight.register_post_accumulate_grad_hook(torch.Tensor.zero_)
    assert list(compat.step_hooks(weight).values()) == [torch.Tensor.zero_]
    compat.step_hooks(weight).clear()
    weight.sum().backward()
    assert weight.all()


def test_tensors_without_values():
    hollow = compat.storage_free(Hollow, (2, 3), (3, 1), torch.half, torch.device("cpu"))
    assert hollow.shape == (2, 3) and hollow.untyped_storage().nbytes() == 0
    assert raised(hollow.neg).args == (aten.neg.default,)
    assert compat.dispatches(hollow) and not compat.dispatches(nn.Parameter())
    tensors = [leaf(), hollow, torch.ones(1, device="meta")]
    assert list(map(compat.has_values, tensors)) == [True, False, False]
    assert torch.vmap(lambda x: x * compat.is_vmapped(x))(torch.ones(1)) == 1


def test_fake_tensors():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with compat.FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x = torch.ones(3)
        assert type(x) is compat.FakeTensor and x.fake_mode is mode and x.constant is None
        assert compat.has_symbolic_shape(x.nonzero()) and not compat.has_symbolic_shape(x)
        wants = [raised(bool, x.sum()), raised(x.numpy), raised(format, x.sum(), ".2f")]
        wants += [raised(torch.equal, x, x), raised(hash, x.long().sum().item())]
        mistakes = [raised(getattr, x, "logits"), raised(x.view, 2)]
    assert list(map(compat.lacked_values, wants + mistakes)) == [True] * 5 + [False] * 2
    assert logging.root.manager.loggerDict.keys() >= set(compat.FAKE_LOGGERS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_where_a_checkpoint_is_running(reentrant):
    def state():
        return compat.in_autograd_function(), compat.saved_tensors_are_hooked()

    inside = []
    checkpoint(lambda x: inside.append(state()) or x * 2, leaf(), use_reentrant=reentrant)
    assert (state(), inside) == ((False, False), [(reentrant, not reentrant)])


def test_the_numbers_of_autograd_nodes():
    number, running = compat.next_node_number(), []
    total = leaf().sum()
    total.grad_fn.register_prehook(lambda _: running.append(compat.running_node_number()))
    total.backward()
    assert running == [number] and compat.running_node_number() is None


def test_the_default_store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        compat.default_store().set("key", "value")
        assert compat.default_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_errors_without_a_type_of_their_own():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        hooked = raised(torch.func.grad(torch.sum), torch.ones(1))
    errors = {
        compat.refused_saved_tensor_hooks: hooked,
        compat.lacked_a_graph: raised(torch.ones(()).backward),
        compat.overwrote_a_saved_tensor: raised(leaf().exp().add_(1).sum().backward),
        compat.meta_kernel_lacks_values: raised(torch.ones((), device="meta").item),
    }
    for test, error in errors.items():
        assert [each for each in errors if each(error)] == [test]


def test_the_error_of_a_module_without_a_forward():
    outer = nn.Sequential(nn.Module())
    error = raised(outer, 1)
    assert compat.lacked_forward(error, outer[0]) and not compat.lacked_forward(error, outer)


def test_the_makers_of_tensors_are_those_that_torch_trusts():
    trusted = torch._weights_only_unpickler._get_allowed_globals()
    assert all(trusted[name] is maker for name, maker in compat.TENSOR_MAKERS.items())


def test_a_loaders_persistent_workers():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert vars(loader)["_iterator"] is None
    vars(loader)["_iterator"] = workers = MagicMock()
    assert iter(loader) is workers
    twin = compat.with_own_worker(loader)
    assert workers not in vars(twin).values() and not twin.persistent_workers


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_that_runs_no_accumulator(reentrant):
    weight, calls = nn.Parameter(torch.ones(2)), []
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *args: calls.append(args))
    with compat.hidden_from_ddp([weight]):
        checkpoint(lambda x: 3 * x * weight, leaf(), use_reentrant=reentrant).sum().backward()
        assert weight.grad.tolist() == [3, 3]
    assert weight.grad is None and not calls
    weight.sum().backward()
    assert len(calls) == 1


def test_no_dispatch_modes_sets_a_fake_mode_aside_and_lets_another_in():
    with compat.FakeTensorMode():
        with compat.no_dispatch_modes(), compat.FakeTensorMode() as inner:
            assert torch.ones(1).fake_mode is inner
        with compat.no_dispatch_modes():
            assert type(torch.ones(1)) is torch.Tensor
        assert isinstance(torch.ones(1), compat.FakeTensor)


def test_operators_that_only_an_accelerator_has():
    fused = (aten._thnn_fused_gru_cell, aten.cudnn_grid_sampler, aten._lstm_mps)
    assert all(compat.is_accelerator_only(op.default) for op in fused)
    assert not compat.is_accelerator_only(aten.nonzero.default)


def test_a_generators_label_is_saved_and_restored_with_its_state():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        assert torch.equal(compat.label_or_state(), torch.get_rng_state())
        compat.label_generator(70_000)
        with torch.random.fork_rng(devices=[]):
            compat.label_generator(0)
            assert compat.label_or_state() == 0
        assert (compat.label_or_state(), torch.initial_seed()) == (70_000, 5)

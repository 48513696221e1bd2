import pytest
import torch
from hypothesis import given
from torch import nn

import trainprep
from tests.core.trees import Tiny, holder, models, paths
from trainprep import Tree, walk


def is_module(node):
    return node.kind == "module"


def test_root_comes_first_and_each_kind_of_member_follows():
    model = holder(bn=nn.BatchNorm1d(2), mask=torch.ones(2))
    nodes = {node.path: node for node in walk(model)}
    assert list(nodes)[:3] == ["", "bn", "bn.weight"]
    assert nodes[""].value is model and nodes[""].parent is None
    kinds = [nodes[path].kind for path in ("bn", "bn.bias", "bn.running_var", "mask")]
    assert kinds == ["module", "parameter", "buffer", "tensor"]
    assert nodes["bn.bias"].parent is model.bn


@given(models())
def test_walk_agrees_with_torch(model):
    nodes = list(walk(model))
    assert paths(filter(is_module, nodes)) == [name for name, _ in model.named_modules()]
    assert paths(Tree(model).parameters) == [name for name, _ in model.named_parameters()]
    assert len({id(node.value) for node in nodes}) == len(nodes)
    every_name = {
        name: value
        for named in (model.named_modules, model.named_parameters, model.named_buffers)
        for name, value in named(remove_duplicate=False)
    }
    aliases = [(alias, node) for node in nodes for alias in node.aliases]
    assert sorted(alias for alias, _ in aliases) == sorted(every_name)
    assert all(every_name[alias] is node.value for alias, node in aliases)


@given(models())
def test_orders_hold_the_same_nodes_and_post_order_puts_members_first(model):
    post = paths(walk(model, order="post"))
    assert sorted(post) == sorted(paths(walk(model))) == sorted(paths(walk(model, sort=True)))
    for node in walk(model):
        assert node.owner is None or post.index(node.path) < post.index(node.owner.path)


def test_a_tied_weight_comes_once_under_its_first_name():
    (tied,) = [node for node in walk(Tiny()) if len(node.aliases) > 1]
    assert (tied.path, tied.aliases) == ("embed.weight", ("embed.weight", "head.weight"))


def test_plain_containers_are_opened_and_marked():
    bn = nn.BatchNorm1d(2)
    model = holder(a=[1, {"y": holder(bn=bn)}, (nn.Parameter(torch.ones(1)),)], b=nn.ReLU())
    nodes = {node.path: node for node in walk(model)}
    assert nodes["a.1.y.bn"].value is bn
    assert nodes["a.1.y"].parent is model
    assert [path for path, node in nodes.items() if node.registered] == ["", "b"]
    assert nodes["a.2.0"].kind == "parameter"


def test_a_registered_name_is_canonical_even_where_a_list_comes_first():
    layer = nn.Linear(1, 1)
    tree = Tree(holder(first=holder(shortcuts=[layer]), second=layer))
    assert tree["second"].aliases == ("second", "first.shortcuts.0")
    assert tree["first.shortcuts.0.bias"].registered


def test_an_attribute_set_before_the_base_constructor_is_found():
    class Early(nn.Module):
        def __init__(self):
            self.layers = [nn.ReLU()]
            super().__init__()

    assert paths(walk(Early())) == ["", "layers.0"]


def test_an_rnns_bookkeeping_adds_no_aliases():
    assert all(len(node.aliases) == 1 for node in walk(nn.LSTM(2, 2)))


def test_sorting_keeps_sequences_by_index():
    model = holder(z=nn.ModuleList(nn.ReLU() for _ in range(11)), a=nn.Sequential())
    model.a.add_module("second", nn.ReLU())
    model.a.add_module("first", nn.ReLU())
    expected = ["", "a", "a.second", "a.first", "z", *(f"z.{index}" for index in range(11))]
    assert paths(walk(model, sort=True)) == expected


def test_recursive_prefix_and_predicate():
    model = Tiny()
    direct = ["", "token", "stem", "blocks", "up", "embed", "head"]
    assert paths(walk(model, recursive=False)) == direct
    assert paths(walk(model.stem, prefix="net")) == ["net", "net.weight", "net.bias"]
    relus = walk(model, predicate=lambda node: isinstance(node.value, nn.ReLU))
    assert paths(relus) == ["blocks.0.act", "blocks.1.act"]
    with pytest.raises(ValueError, match="'pre' or 'post'"):
        walk(model, order="in")


def test_cycles_end_and_add_no_alias():
    model = holder(child=holder())
    loop = [model]
    loop.append(loop)
    model.child.owner, model.child.registered_owner = loop, model
    assert [node.aliases for node in walk(model)] == [("",), ("child",)]


def test_siblings_that_all_know_each_other_stay_cheap():
    blocks = [nn.Linear(1, 1) for _ in range(40)]
    for block in blocks:
        block.peers = blocks
    assert len(Tree(nn.Sequential(*blocks))["0"].aliases) == 40


def test_sharing_at_every_level_ends():
    model = nn.ReLU()
    for _ in range(60):
        model = holder(a=model, b=model)
    assert len(list(walk(model))) == 61


def test_five_thousand_levels():
    leaf = model = nn.ReLU()
    nested = [nn.Tanh()]
    for _ in range(5000):
        model, nested = holder(m=model), [nested]
    model.nested = nested
    assert len(list(walk(model, order="post", sort=True))) == 5002
    assert trainprep.path_of(model, leaf) == ".".join("m" * 5000)
    assert len(trainprep.select(model, type="activation", path=["m", "nested"])) == 2


def test_wrappers_add_nothing_to_paths(tmp_path):
    model = Tiny()
    expected = paths(walk(model))
    model.stem = torch.compile(model.stem, backend="eager")
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert paths(walk(wrapped)) == expected
        assert trainprep.path_of(wrapped, model.stem) == "stem"
    finally:
        torch.distributed.destroy_process_group()


def test_apply_goes_children_first_and_once_each():
    shared, seen = nn.ReLU(), []
    model = holder(a=holder(act=shared), b=shared, c=[nn.Tanh()])
    assert trainprep.apply(model, seen.append) is model
    assert seen == [shared, model.a, model.c[0], model]


def test_parent_of_and_path_of():
    model = Tiny()
    assert trainprep.parent_of(model, model.blocks[1].bn) is model.blocks[1]
    assert trainprep.parent_of(model, model) is None
    assert trainprep.path_of(model, model.head.weight) == "embed.weight"
    with pytest.raises(trainprep.TrainprepError, match="ReLU is not part of Tiny"):
        trainprep.path_of(model, nn.ReLU())


@pytest.mark.filterwarnings("ignore:Attribute 'net' is an instance")
def test_saved_hyperparameters_are_no_part_of_the_model():
    from pytorch_lightning import LightningModule

    class Wrapper(LightningModule):
        def __init__(self, net):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

    model = Wrapper(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)))
    assert [node.aliases for node in Tree(model).tensors] == [(key,) for key in model.state_dict()]
    result = trainprep.prepare({"defaults": [{"stage": "linear_probe"}]}, model)
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trainable == ["net.1.weight", "net.1.bias"]
    assert not any(stage["findings"] for stage in result.manifest["stages"])
    # A stored plan may still name the copy.
    copy = Tree(model)["_hparams_initial.net.1"].value
    assert copy is model._hparams_initial["net"][1] and copy is not model.net[1]

"""What the runner keeps true through a user's own stage, and what a model remembers."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import trainprep
from tests.helpers import findings, record
from tests.pipeline.lightning_parts import Lit, fit, recipe
from tests.pipeline.training_parts import Result
from trainprep._run import books

LOADED = 0.5
X = torch.ones(2, 4)
INIT = {"rules": {"all": {"type": "linear", "scheme": "zeros", "bias": 0}}}


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))


def wrap(model):
    model[0] = nn.Sequential(model[0], nn.Linear(4, 4))


def move(model):
    model.append(model.pop(0))


def swap(model):
    model[0], model[1] = model[1], model[0]


def derive(make):
    return lambda model: setattr(model[0], "weight", nn.Parameter(make(model[0].weight)))


def copy_into_new(model):
    old, model[0] = model[0], nn.Linear(4, 4)
    model[0].load_state_dict(old.state_dict())


def rebuild(model):
    """Through Python's numbers, where no operator shows where the values came from."""
    old, model[0] = model[0], nn.Sequential(nn.Linear(4, 4))
    model[0][0].weight = nn.Parameter(torch.tensor(old.weight.tolist()))


#: Each edit, and where it leaves the values of `0.weight`.
EDITS = {
    "wrap": (wrap, "0.0.weight"),
    "move": (move, "2.weight"),
    "swap": (swap, "1.weight"),
    "shared": (derive(lambda weight: weight.data), "0.weight"),
    "slice": (derive(lambda weight: weight[:2]), "0.weight"),
    "picked rows": (derive(lambda weight: weight[[0, 2]].clone()), "0.weight"),
    "clone": (derive(lambda weight: weight.detach().clone()), "0.weight"),
    "cast": (derive(lambda weight: weight.double()), "0.weight"),
    "deepcopy": (lambda model: model.insert(0, copy.deepcopy(model.pop(0))), "0.weight"),
    "copied in": (copy_into_new, "0.weight"),
    "rebuilt": (rebuild, "0.0.weight"),
    "like": (derive(torch.ones_like), None),
    "redrawn": (derive(lambda weight: weight.detach().clone().normal_()), None),
    "scaled draw": (derive(lambda weight: torch.randn(4, 4) * weight.norm()), None),
    "replaced": (lambda model: model.__setitem__(0, nn.Linear(4, 4)), None),
    "cut in place": (lambda m: setattr(m[0].weight, "data", m[0].weight.data[:2]), "0.weight"),
}


class Edit(trainprep.Stage):
    effect = "structure"

    def __init__(self, how, renames=None):
        self.how, self.renames = how, renames or ({"0": "0.0"} if how == "rebuilt" else {})

    def plan(self, model, context):
        return {"renames": self.renames}

    def apply(self, model, plan):
        EDITS[self.how][0](model)


def edit(how, **options):
    return {"_target_": f"{__name__}.Edit", "how": how, **options}


@pytest.fixture
def build(tmp_path):
    save_file({"0.weight": torch.full((4, 4), LOADED)}, tmp_path / "first.safetensors")
    return {"weights": str(tmp_path / "first.safetensors")}


def spared(model):
    """The parameters that an init of zeros left alone."""
    return [name for name, value in model.named_parameters() if value.any()]


@pytest.mark.parametrize("how", EDITS)
def test_loaded_weights_survive_a_later_init(build, how):
    stages, path = {"build": build, "edit": edit(how), "init": INIT}, EDITS[how][1]
    model = trainprep.prepare({"stages": stages}, net()).model
    assert [name for name in spared(model) if name.endswith("weight")] == ([path] if path else [])
    assert path is None or model.get_parameter(path).eq(LOADED).all()


@pytest.mark.parametrize("how", ["wrap", "swap", "shared", "slice", "clone", "like"])
def test_a_plan_knows_what_is_loaded_as_a_run_does(build, how):
    def written(mode):
        stages = {"build": build, "edit": edit(how), "init": INIT}
        made = {"mode": mode, "model": {"_target_": f"{__name__}.net"}, "stages": stages}
        return [c["path"] for c in record(trainprep.prepare(made).manifest, "init")["changes"]]

    assert written("plan") == written("prep")


@pytest.mark.parametrize("how", EDITS)
def test_the_optimizer_follows(how):
    model = net()
    first, *rest = model.named_parameters()
    optimizer = torch.optim.Adam([{"params": [first]}, {"params": rest}])
    model(X).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    trainprep.prepare({"stages": {"edit": edit(how)}}, model, optimizer=optimizer)
    pairs = [zip(g["param_names"], g["params"], strict=True) for g in optimizer.param_groups]
    groups = [{name: id(value) for name, value in each} for each in pairs]
    assert groups[0] | groups[1] == {name: id(value) for name, value in model.named_parameters()}
    assert EDITS[how][1] in (None, *groups[0])
    assert set(optimizer.state) <= set(model.parameters())
    sum(value.sum() for value in model.parameters()).backward()
    optimizer.step()  # fails on state of another shape or dtype


@pytest.mark.parametrize(
    ("how", "pinned"),
    [("wrap", ["0.0"]), ("swap", ["1"]), ("replaced", ["0"]), ("rebuilt", ["0.0"])],
)
def test_a_pin_follows(how, pinned):
    stages = {"setattr": {"rules": {"first": {"path": "0", "set": {"training": False}}}}}
    model = trainprep.prepare({"stages": {**stages, "edit": edit(how)}}, net()).model.train()
    assert [name for name, layer in model.named_modules() if not layer.training] == pinned


def test_a_cut_and_what_it_dropped_follow():
    stages = {"prune": {"fetch": "0"}, "edit": edit("swap")}
    model = trainprep.prepare({"stages": stages}, net(), X).model
    assert [node.path for node in trainprep.walk(model, recursive=False) if node.dropped] == [
        "0",
        "2",
    ]
    model = trainprep.prepare({"stages": {**stages, "edit": edit("rebuilt")}}, net(), X).model
    assert torch.equal(model(X), model[0](X))


def test_later_stages_read_earlier_records_by_todays_paths():
    def init(path):
        return {"kind": "init", "rules": {"one": {"path": path, "scheme": "ones", "bias": 1}}}

    stages = {"first": init("0"), "edit": edit("swap"), "second": init("2")}
    manifest = trainprep.prepare({"stages": stages}, net()).manifest
    assert record(manifest, "second")["details"]["untouched"] == ["0.weight", "0.bias"]
    assert record(manifest, "first")["changes"][0]["path"] == "0.weight"


def test_a_rename_that_did_not_happen_is_a_warning():
    stages = {"edit": edit("wrap", renames={"0": "0.base", "1": "1", "9": "2"})}
    (found,) = findings(trainprep.prepare({"stages": stages}, net()).manifest)
    assert (found["check"], found["severity"]) == ("renames", "warning")
    assert "renames 0, 9," in found["message"]


def test_the_runner_walks_no_more_for_more_rules(monkeypatch):
    def walks(count):
        model, made = nn.Sequential(*(nn.Linear(1, 1) for _ in range(count))), []
        rules = {f"r{n}": {"path": str(n), "set": {"requires_grad": False}} for n in range(count)}
        monkeypatch.setattr(books, "Tree", lambda model: made.append(0) or trainprep.Tree(model))
        trainprep.prepare({"stages": {"setattr": {"rules": rules}}}, model)
        return len(made)

    assert walks(2) == walks(20) > 0


JOURNEYS = {
    "itself": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "inside another": lambda model: nn.Sequential(model),
    "its layers alone": lambda model: nn.Sequential(*reversed(model)),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_second_prepare_spares_loaded_weights(build, journey):
    model = JOURNEYS[journey](trainprep.prepare({"stages": {"build": build}}, net()).model)
    trainprep.prepare({"stages": {"init": INIT}}, model)
    (name,) = spared(model)
    assert model.get_parameter(name).eq(LOADED).all()


def test_weights_that_were_declared_loaded_are_remembered():
    model = trainprep.prepare({"stages": {"build": {"loaded": "1"}}}, net()).model
    assert spared(trainprep.prepare({"stages": {"init": INIT}}, model).model) == [
        "1.weight",
        "1.bias",
    ]


def test_what_was_overwritten_is_loaded_no_more(build):
    ones = {"rules": {"all": {"type": "linear", "scheme": "ones", "overwrite": True}}}
    model = trainprep.prepare({"stages": {"build": build, "init": ones}}, net()).model
    assert spared(trainprep.prepare({"stages": {"init": INIT}}, model).model) == []


def test_callbacks_spare_what_prepare_loaded_into_a_part(tmp_path):
    save_file({"weight": torch.full((8, 4), LOADED)}, file := tmp_path / "stem.safetensors")
    module = Lit()
    trainprep.prepare({"stages": {"build": {"weights": str(file)}}}, module.net.stem)
    fit(recipe(init=INIT), module)
    assert module.start["stem.weight"].eq(LOADED).all() and not module.start["fc.weight"].any()


def declared():
    return trainprep.prepare({"stages": {"build": {"loaded": "1"}}}, net()).model


def test_the_command_reads_the_history_of_the_model_that_it_constructs(tmp_path):
    result = Result(
        tmp_path, {"model": {"_target_": f"{__name__}.declared"}, "stages": {"init": INIT}}
    )
    assert {name for name, value in result.weights().items() if value.any()} == {
        "1.weight",
        "1.bias",
    }


def test_after_load_only_a_new_layer_is_drawn(tmp_path):
    made = {"model": {"_target_": f"{__name__}.net"}, "stages": {"edit": edit("wrap")}}
    model = trainprep.load(Result(tmp_path, made).directory, trust=True)
    with pytest.raises(trainprep.RecipeError, match="overwrite: true"):
        trainprep.prepare({"stages": {"init": INIT}}, model)
    model[2] = nn.Linear(4, 4)
    trainprep.prepare({"stages": {"init": INIT}}, model)
    assert spared(model) == [
        f"{p}.{name}" for p in ("0.0", "0.1", "1") for name in ("weight", "bias")
    ]


def test_prepare_draws_a_trained_network_anew_unless_it_adds_layers_first():
    module, _ = fit(recipe())
    head = {"path": "fc", "with": {"_target_": nn.Linear, "in_features": 8, "out_features": 2}}
    grown = copy.deepcopy(module.net)
    trainprep.prepare(recipe(replace={"rules": {"fc": head}}, init=INIT), grown)
    assert torch.equal(grown.stem.weight, module.net.stem.weight) and not grown.fc.weight.any()
    assert not trainprep.prepare(recipe(init=INIT), module.net).model.stem.weight.any()


def test_an_optimizer_may_hold_parameters_that_are_still_lazy():
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
    optimizer = torch.optim.Adam(model.parameters())
    freeze = {"rules": {"first": {"path": "0", "set": {"requires_grad": False}}}}
    trainprep.prepare({"seed": 0, "stages": {"setattr": freeze}}, model, optimizer=optimizer)
    model(X).sum().backward()
    optimizer.step()
    assert set(optimizer.state) == set(model[1].parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_a_weight_that_the_user_reparametrizes_between_runs_stays_loaded(reparametrize):
    model = net()
    trainprep.prepare({"seed": 0, "stages": {"build": {"loaded": {"path": "0"}}}}, model)
    reparametrize(model[0])
    result = trainprep.prepare({"seed": 0, "stages": {"init": INIT}}, model)
    written = {change["path"] for change in record(result.manifest, "init")["changes"]}
    assert written == {"1.weight", "1.bias", "2.weight", "2.bias"}


def test_compiled_code_in_a_stage_runs_eagerly_while_the_books_are_kept(build, monkeypatch):
    """Otherwise torch.compile would compile the code that watches its operators."""
    doubled = torch.compile(lambda weight: weight * 2, backend="eager")
    monkeypatch.setitem(EDITS, "compiled", (derive(doubled), "0.weight"))
    frames = torch._dynamo.utils.counters["frames"]
    before, stages = frames["total"], {"build": build, "edit": edit("compiled"), "init": INIT}
    assert trainprep.prepare({"stages": stages}, net()).model[0].weight.eq(2 * LOADED).all()
    assert frames["total"] == before

"""Runs that are doomed by their parameters, their data or their loss."""

import copy

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import trainprep
from tests.helpers import findings
from tests.stages.verify_models import Net, mlp
from tests.stages.verify_runs import checked, loader

CLASSES = {"_target_": "trainprep.tasks.Classification"}


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 32)


def classifier(*after, classes=3):
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, classes), *after)


class Shifted(nn.Module):
    def __init__(self, fill=None, size=32):
        super().__init__()
        self.layer, self.shift = nn.Linear(32, 32), nn.Parameter(torch.empty(size))
        if fill == "numpy":
            self.shift.detach().numpy()[:] = 0
        elif fill == "parts":
            for part in self.shift.detach().chunk(2):
                part.normal_()

    def forward(self, x):
        return self.layer(x) + self.shift.clamp(-1, 1).nan_to_num()


def built(x, rule=None, **arguments):
    stages = {"init": {"rules": {"one": rule}}} if rule else {}
    model = {"_target_": f"{__name__}.Shifted", **arguments}
    found = checked(None, x, model=model, stages={**stages, "verify": {}})
    return [path for _, check, path in found if check == "uninitialised"]


@pytest.mark.parametrize("size", [1, 32])
def test_a_parameter_that_nothing_wrote(x, size):
    assert built(x, size=size) == ["shift"]
    assert built(x, {"type": "linear", "scheme": "xavier_normal"}, size=size) == ["shift"]


def test_any_write_initialises_a_parameter(x):
    assert built(x, {"param": "shift", "scheme": "zeros"}) == []
    assert built(x, fill="numpy") == built(x, fill="parts") == []


def test_a_handed_in_model_is_judged_by_what_its_memory_holds(x):
    model = Shifted("numpy")
    model.shift.detach().view(torch.int64)[:2] = 0x7F3A_1C00_0B20  # as an allocator leaves it
    assert checked(model, x)[0][1:] == ("uninitialised", "shift")
    nn.init.uniform_(model.shift, 1e-41, 1e-40)  # as weight decay leaves it
    assert checked(model, x) == []


def test_a_new_layer_that_is_frozen_with_the_loaded_ones(x, tmp_path):
    torch.save(mlp(1).state_dict(), tmp_path / "first.pt")

    def run(path, **build):
        freeze = {"rules": {"freeze": {"path": path, "set": {"requires_grad": False}}}}
        found = checked(mlp(3), x, stages={"build": build, "setattr": freeze, "verify": {}})
        return [each for each in found if each[1] == "frozen_random"]

    weights = str(tmp_path / "first.pt")
    assert run(["0", "2"], weights=weights) == [("warning", "frozen_random", "2")]
    assert run(["0"], weights=weights) == run(["0", "2"]) == []
    assert run(["0", "2"], weights=weights, loaded="2") == []


def test_a_frozen_head_on_a_handed_in_model(x):
    freeze = {"rules": {"freeze": {"exclude": "**.0", "set": {"requires_grad": False}}}}
    stages = {"head": {"out_features": 3}, "setattr": freeze | {"after": "head"}, "verify": {}}
    found = checked(mlp(), x, stages=stages)
    assert [path for _, check, path in found if check == "frozen_random"] == ["task_head"]


def test_what_transformers_loaded_stays_loaded_in_a_copy_or_a_resize(tmp_path):
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=False, pad_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def frozen_random(model):
        model.requires_grad_(False).transformer.ln_f.requires_grad_(True)
        found = checked(model, torch.randint(1, 50, (2, 8)))
        return [path for _, check, path in found if check == "frozen_random"]

    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    model.resize_token_embeddings(56, mean_resizing=False)
    model.transformer.h[0] = copy.deepcopy(model.transformer.h[0])
    assert frozen_random(model) == []
    pytest.importorskip("transformers", minversion="5")  # 4 leaves no mark on what it loaded
    model = transformers.GPT2ForSequenceClassification.from_pretrained(tmp_path)
    assert frozen_random(model) == ["score"]


class Compensated(torch.optim.AdamW):
    """Stands for an optimizer that keeps what rounding loses."""


@pytest.mark.parametrize(
    ("dtype", "make", "rate", "is_lost"),
    [
        (torch.bfloat16, torch.optim.AdamW, 2e-5, True),
        (torch.bfloat16, torch.optim.AdamW, 1e-3, False),
        (torch.bfloat16, Compensated, 2e-5, False),
        (torch.float32, torch.optim.AdamW, 2e-5, False),
    ],
)
def test_updates_that_rounding_loses(x, dtype, make, rate, is_lost):
    model = mlp().to(dtype)
    optimizer = make(model.parameters(), rate)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    found = findings(trainprep.prepare({"stages": {"verify": {}}}, model, x, optimizer).manifest)
    assert [each["check"] for each in found] == ["lost_updates"] * is_lost
    if is_lost:
        before = nn.utils.parameters_to_vector(model.parameters())
        model(x.to(dtype)).sum().backward()
        make(model.parameters(), rate).step()
        unchanged = (nn.utils.parameters_to_vector(model.parameters()) == before).float().mean()
        assert found[0]["value"] == pytest.approx(unchanged.item(), abs=0.05)


def test_the_recipe_tells_the_rate_before_there_is_an_optimizer(x):
    assert checked(mlp().bfloat16(), x, optimizer={"lr": 2e-5})[0][1] == "lost_updates"


def test_pixels_from_0_to_255(x):
    pixels = torch.rand_like(x) * 255
    data = loader(pixels, torch.arange(16) % 3)
    found = checked(classifier(), data=data, task=CLASSES)
    assert found == [("warning", "input_scale", "0"), ("warning", "first_loss", "2")]
    assert checked(classifier(), pixels / 255) == []
    assert checked(Net(lambda net, x: net.rest(x / 255), rest=classifier()), pixels) == []


@pytest.mark.parametrize(
    ("after", "classes", "task", "is_wrong"),
    [
        (nn.Softmax(1), 3, CLASSES, True),
        (nn.Sigmoid(), 1, CLASSES, True),
        (nn.Softmax(1), 3, {"_target_": "torch.nn.NLLLoss"}, True),
        (nn.LogSoftmax(1), 3, CLASSES, False),
        (nn.LogSoftmax(1), 3, {"_target_": "torch.nn.NLLLoss"}, False),
        (nn.Sigmoid(), 1, {"_target_": "trainprep.tasks.Regression"}, False),
    ],
)
def test_probabilities_where_the_loss_wants_logits(x, after, classes, task, is_wrong):
    data = loader(x, torch.arange(16) % 2)
    found = checked(classifier(after, classes=classes), data=data, task=task)
    assert found == [("warning", "probabilities_as_logits", "3")] * is_wrong


def test_logits_where_the_loss_wants_their_log_softmax(x):
    task = {"_target_": "torch.nn.NLLLoss"}
    found = checked(classifier(), data=loader(x, torch.arange(16) % 3), task=task)
    assert found == [("warning", "first_loss", "2")]


def nearest_target(output, target):
    return F.l1_loss(output, target[None], reduction="none").amin(1).mean()


def squared_error(output, target):
    return (output - target).square().mean()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss", "shape", "severities"),
    [
        ("torch.nn.MSELoss", (16,), ["error"]),
        (f"{__name__}.squared_error", (16,), ["warning"]),
        (f"{__name__}.nearest_target", (16,), []),
        ("torch.nn.MSELoss", (16, 1), []),
        ("trainprep.tasks.Regression", (16,), []),
    ],
)
def test_a_target_that_broadcasts(x, loss, shape, severities):
    data = loader(x, torch.randn(shape))
    found = checked(classifier(classes=1), data=data, task={"_target_": loss})
    assert found == [(severity, "target_shape", "") for severity in severities]


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-5)


@pytest.mark.filterwarnings("ignore")
def test_callbacks_see_the_users_optimizer_and_loss_and_leave_no_trace(x):
    def fit(net, callbacks):
        torch.manual_seed(1)
        quiet = {"accelerator": "cpu", "barebones": True, "precision": "bf16-true"}
        trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, **quiet)
        dataset = torch.utils.data.TensorDataset(x, torch.arange(16) % 3)
        trainer.fit(Module(net), torch.utils.data.DataLoader(dataset, 8, shuffle=True))
        return nn.utils.parameters_to_vector(net.parameters())

    net = nn.Sequential(nn.Dropout(), Net(lambda net, x: x.cumsum(0)), classifier(nn.Softmax(1)))
    callbacks = trainprep.callbacks({"stages": {"verify": {}}}, "net", loss=F.cross_entropy)
    assert torch.equal(fit(copy.deepcopy(net), []), fit(net, callbacks))
    checks = {each["check"] for each in findings(callbacks[0].manifest)}
    assert checks == {"lost_updates", "probabilities_as_logits", "batch_mixing"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("loss", "ignore", "told"),
    [
        (None, [], "first_loss, probabilities_as_logits, target_shape"),
        (None, ["first_loss", "target_shape"], "probabilities_as_logits"),
        (None, ["first_loss", "target_shape", "probabilities_as_logits"], None),
        (F.cross_entropy, [], None),
    ],
)
def test_callbacks_say_what_they_had_no_loss_for(x, caplog, loss, ignore, told):
    callbacks = trainprep.callbacks({"stages": {"verify": {"ignore": ignore}}}, "net", loss=loss)
    trainer = lightning.Trainer(max_steps=1, callbacks=callbacks, accelerator="cpu", barebones=True)
    dataset = torch.utils.data.TensorDataset(x, torch.arange(16) % 3)
    trainer.fit(Module(classifier()), torch.utils.data.DataLoader(dataset, 8))
    lines = [each.getMessage() for each in caplog.records if each.name == "trainprep"]
    assert len(lines) == bool(told)
    assert all(f"did not check {told}: there is no loss" in line for line in lines)


def test_the_summary_says_what_no_loss_showed(x):
    def summary(model, inputs=None, **recipe):
        run = trainprep.prepare({"stages": {"verify": {}}, **recipe}, model, inputs)
        return run.manifest["stages"][-1]["summary"][-1]

    tokens = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20))
    assert summary(tokens, torch.randint(20, (4, 8))).endswith("future_leak: there is no loss")
    task, data = {"_target_": "torch.nn.MultiMarginLoss"}, loader(x, torch.arange(16) % 3)
    assert summary(classifier(), data=data, task=task).endswith("the loss is of no known kind")


def grown(scales):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in scales))
    for block, scale in zip(model, scales, strict=True):
        nn.init.normal_(block[0].weight, std=scale)
    return model


@pytest.mark.parametrize(
    ("scales", "loaded", "named"),
    [
        ([0.7, 1, 1.5, 2], True, []),
        ([0.7, 0.7, 1.5, 2], False, ["2.0", "3.0"]),
        ([0.2, 0.2, 0.2, 4], True, ["3.0"]),
        ([100, 100, 100], True, ["0.0", "1.0", "2.0"]),
    ],
)
def test_trained_weights_may_be_large_if_their_namesakes_are(x, scales, loaded, named):
    found = checked(grown(scales), x, stages={"build": {"loaded": loaded}, "verify": {}})
    assert sorted(path for _, check, path in found if check == "gain") == named


@pytest.mark.parametrize("loaded", [True, False])
def test_a_trained_table_may_be_large(loaded):
    model = nn.Sequential(nn.Embedding(20, 32), nn.LayerNorm(32), nn.Linear(32, 3))
    nn.init.normal_(model[0].weight, std=20)
    stages = {"build": {"loaded": loaded}, "verify": {}}
    found = checked(model, torch.randint(20, (16,)), stages=stages)
    assert found == [("warning", "gain", "0")] * (not loaded)


def test_a_loss_that_picks_none_of_a_heads_outputs(x):
    def forward(net, x):
        return {"loss": torch.cat([net.small(x), net.large(x)], 1)[:, :3].square().mean()}

    model = Net(forward, small=nn.Linear(32, 3), large=nn.Linear(32, 3))
    (found,) = findings(trainprep.prepare({"stages": {"verify": {}}}, model, x).manifest)
    assert found["path"] == "large" and "picks none of its outputs" in found["cause"]


def test_a_finding_names_the_rule_that_set_its_own_layer(x):
    init = {"rules": {"wide": {"path": "0", "scheme": "normal", "std": 4}}}
    run = trainprep.prepare({"stages": {"init": init, "verify": {}}}, classifier(), x)
    assert findings(run.manifest)[0]["message"].endswith("Its weights were set by init.wide.")

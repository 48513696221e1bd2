"""Models that the release pickled name classes by their module paths, and must still work."""

import copy
import io

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import trainprep
from tests.release.cases import CASES, WEIGHTS, state_of, wave


def unpickled(released, name):
    return torch.load(released / name / "model.pt", weights_only=False)


def pickled_again(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        pytest.param(lambda model: model, torch.float32, id="as_saved"),
        pytest.param(lambda model: model.double(), torch.float64, id="double"),
        pytest.param(copy.deepcopy, torch.float32, id="deepcopy"),
        pytest.param(pickled_again, torch.float32, id="pickled_again"),
    ],
)
def test_a_pickle_keeps_its_outputs_keys_and_pins(released, name, change, dtype):
    expected = torch.load(released / name / "expected.pt")
    source = unpickled(released, name)
    model = change(source)
    if model is not source:  # a copy that still ran its source's layers would show
        for parameter in source.parameters():
            parameter.detach().fill_(torch.nan)
    outputs = CASES[name].outputs(model, dtype)
    torch.testing.assert_close(
        outputs, expected["outputs"], atol=1e-4, rtol=1e-4, check_dtype=False
    )
    assert state_of(model) == expected["state"]


def test_a_pickles_pins_and_attributes(released):
    model = unpickled(released, "setattr").eval().train()
    assert [layer.training for layer in model] == [True, False, True, True, True, True]
    assert model[2].max_val == float("inf")


@pytest.mark.parametrize("name", [name for name in CASES if name != "replace"])
def test_a_pickle_loads_the_originals_state_dict(released, name):
    model, state = unpickled(released, name), CASES[name].original().state_dict()
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert missing == (
        ["task_head.weight", "task_head.bias"] if "head" in CASES[name].stages else []
    )
    # A pickle after `remove` holds nothing of trainprep, so nothing hides the removed keys.
    assert unexpected == (["5.weight", "5.bias"] if name == "remove" else [])
    kept = {key: value for key, value in model.state_dict().items() if key not in missing}
    torch.testing.assert_close(kept, {key: state[key] for key in kept})


class Still(pl.LightningModule):
    """Trains without moving a weight."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit(model, stages):
    trainer = pl.Trainer(
        callbacks=trainprep.callbacks({"stages": stages}, root="net"),
        accelerator="cpu",
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Still(model), DataLoader(wave(6, 4), batch_size=6))


def test_init_spares_what_an_untrained_pickle_had_loaded(released):
    model = unpickled(released, "loaded")
    fit(model, {"init": {"rules": {"all": {"type": "linear", "scheme": "ones", "bias": 1}}}})
    state = model.state_dict()
    assert all(torch.equal(state[key], value) for key, value in WEIGHTS.items())
    assert all(state[key].eq(1).all() for key in ("3.weight", "3.bias", "5.weight", "5.bias"))


def test_a_pickle_remembers_its_stages(released):
    model = unpickled(released, "head_on_sequential")
    head = model.task_head
    fit(model, CASES["head_on_sequential"].stages)  # a second head would be refused
    assert model.task_head is head
